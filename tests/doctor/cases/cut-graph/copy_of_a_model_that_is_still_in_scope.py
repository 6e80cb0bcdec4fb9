"""The copy's first layer never trains. Its untouched original doesn't make it a target network."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 1))
net = copy.deepcopy(model)
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
x, y = torch.randn(16, 4), torch.randn(16, 1)
for _ in range(5):
    h = torch.tensor(net[:2](x).tolist())  # <-
    optimizer.zero_grad()
    F.mse_loss(net[2](h), y).backward()
    optimizer.step()
