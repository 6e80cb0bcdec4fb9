import torch
from torch import nn

torch.manual_seed(0)
net = nn.Linear(4, 1)
opt = torch.optim.SGD(net.parameters(), lr=0.1)
l2 = sum(p.pow(2).sum() for p in net.parameters())  # <-
for _ in range(3):
    opt.zero_grad()
    (net(torch.randn(5, 4)).pow(2).mean() + l2).backward()
    opt.step()
