import torch
from torch import nn

torch.manual_seed(0)
net = nn.Linear(4, 1)
opt = torch.optim.SGD(net.parameters(), lr=0.1)
for _ in range(3):
    sums = [torch.zeros_like(p) for p in net.parameters()]
    for x in torch.randn(4, 4):
        net.zero_grad()
        net(x).pow(2).sum().backward()
        nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        for total, p in zip(sums, net.parameters(), strict=True):
            total += p.grad
    for total, p in zip(sums, net.parameters(), strict=True):
        p.grad.copy_(total + 0.1 * torch.randn_like(total))
    opt.step()
