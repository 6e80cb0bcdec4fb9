import torch
from torch import nn

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(16, 2), nn.Tanh(), nn.Linear(2, 1))  # <-
opt = torch.optim.SGD(net.parameters(), lr=0.01)
x = torch.rand(4, 16) * 65535  # <-
for _ in range(3):
    opt.zero_grad()
    net(x).pow(2).mean().backward()  # <-
    opt.step()
