import torch
from torch import nn

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
opt = torch.optim.SGD(net.parameters(), lr=0.1)
anchors = []
for _ in range(2):
    for _ in range(3):
        loss = net(torch.randn(6, 4)).pow(2).mean()
        for old, fisher in anchors:
            loss = loss + sum((f * (p - o) ** 2).sum() for p, o, f in zip(net.parameters(), old, fisher, strict=True))
        opt.zero_grad()
        loss.backward()
        opt.step()
    fisher = [torch.zeros_like(p) for p in net.parameters()]
    for _ in range(4):
        opt.zero_grad()
        net(torch.randn(1, 4)).log_softmax(1)[0, 0].backward()
        for f, p in zip(fisher, net.parameters(), strict=True):
            f += p.grad**2
    anchors.append(([p.detach().clone() for p in net.parameters()], fisher))
