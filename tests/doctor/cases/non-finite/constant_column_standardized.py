import torch
from torch import nn

torch.manual_seed(0)
x = torch.cat([torch.randn(9, 3), torch.ones(9, 1)], 1)
x = (x - x.mean(0)) / x.std(0)  # <-
net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
opt = torch.optim.SGD(net.parameters(), lr=0.1)
for _ in range(3):
    opt.zero_grad()
    net(x).pow(2).mean().backward()
    opt.step()
