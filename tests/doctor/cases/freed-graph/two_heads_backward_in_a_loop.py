import torch
from torch import nn

torch.manual_seed(0)
trunk, heads = nn.Sequential(nn.Linear(4, 8), nn.ReLU()), nn.ModuleList([nn.Linear(8, 1), nn.Linear(8, 1)])
h = trunk(torch.randn(5, 4))  # <-
losses = [head(h).pow(2).mean() for head in heads]
for loss in losses:
    loss.backward()  # <-
