import copy

import torch
from torch import nn

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
opt = torch.optim.SGD(net.parameters(), lr=0.1)
best = None
for _ in range(5):
    opt.zero_grad()
    net(torch.randn(6, 4)).pow(2).mean().backward()
    opt.step()
    total = 0
    for _ in range(5):
        views = [net(torch.randn(6, 4)) for _ in range(4)]
        total += torch.stack(views).mean(0).pow(2).mean().item()
    best = copy.deepcopy(net.state_dict())
