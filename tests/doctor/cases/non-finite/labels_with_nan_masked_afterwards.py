import math

import torch
from torch import nn

torch.manual_seed(0)
net = nn.Linear(4, 1)
opt = torch.optim.SGD(net.parameters(), lr=0.1)
y = torch.tensor([1.0, math.nan, 0.0, 2.0])
for _ in range(3):
    error = (net(torch.randn(4, 4)).squeeze(1) - y) ** 2  # <-
    opt.zero_grad()
    error[~y.isnan()].mean().backward()
    opt.step()
