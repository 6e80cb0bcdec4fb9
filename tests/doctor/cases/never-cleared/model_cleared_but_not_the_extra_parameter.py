import torch
from torch import nn

torch.manual_seed(0)
net, scale = nn.Linear(4, 1), nn.Parameter(torch.ones(()))
opt = torch.optim.SGD([*net.parameters(), scale], lr=0.1)
for _ in range(3):
    net.zero_grad()  # <-
    (net(torch.randn(5, 4)) * scale).pow(2).mean().backward()  # <-
    opt.step()  # <-
