import math

import torch
from torch import nn

torch.manual_seed(0)
T = nn.Sequential(nn.Linear(2, 16), nn.ReLU(), nn.Linear(16, 1))
opt = torch.optim.Adam(T.parameters())
for _ in range(6):
    x = torch.randn(32, 1)
    y = x + torch.randn(32, 1)
    joint, marginal = T(torch.cat([x, y], 1)), T(torch.cat([x, y.roll(1, 0)], 1))
    top = marginal.max().item()
    bound = joint.mean() - ((marginal - top).exp().sum().log() + top - math.log(32))
    opt.zero_grad()
    (-bound).backward()
    opt.step()
