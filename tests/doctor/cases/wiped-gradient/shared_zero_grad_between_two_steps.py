import torch
from torch import nn

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
a, b = torch.optim.SGD(net[0].parameters(), lr=0.1), torch.optim.Adam(net[1].parameters())
for _ in range(3):
    net(torch.randn(5, 4)).pow(2).mean().backward()
    a.step()
    net.zero_grad()  # <-
    b.step()
