import torch
from torch import nn

torch.manual_seed(0)
net = nn.Sequential(
    nn.Linear(4, 8),
    nn.Dropout(1.0),  # <-
    nn.Linear(8, 1),
)
opt = torch.optim.Adam(net.parameters())
for _ in range(3):
    opt.zero_grad()
    (net(torch.randn(5, 4)) - 1).pow(2).mean().backward()
    opt.step()
