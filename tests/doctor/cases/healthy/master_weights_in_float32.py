import torch
from torch import nn

torch.manual_seed(0)
net = nn.Linear(4, 2).bfloat16()
masters = [p.detach().float().requires_grad_() for p in net.parameters()]
opt = torch.optim.Adam(masters, lr=0.01)
for _ in range(4):
    net.zero_grad()
    net(torch.randn(5, 4).bfloat16()).float().pow(2).mean().backward()
    for master, p in zip(masters, net.parameters(), strict=True):
        master.grad = p.grad.float()
    opt.step()
    for master, p in zip(masters, net.parameters(), strict=True):
        p.data.copy_(master.data)
