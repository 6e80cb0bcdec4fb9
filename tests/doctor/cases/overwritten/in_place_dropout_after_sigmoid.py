import torch
from torch import nn

torch.manual_seed(0)
net = nn.Sequential(
    nn.Linear(4, 8),
    nn.Sigmoid(),
    nn.Dropout(0.3, inplace=True),  # <-
    nn.Linear(8, 1),
)
net(torch.randn(5, 4)).sum().backward()
