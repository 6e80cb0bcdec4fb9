import torch
from torch import nn

torch.manual_seed(0)
net = nn.Sequential(nn.Conv1d(1, 2, 3), nn.BatchNorm1d(2), nn.Flatten(), nn.Linear(4, 1))
for child in list(net.children())[:-1]:
    child.requires_grad_ = False  # <-
opt = torch.optim.Adam(net.parameters())
for _ in range(3):
    opt.zero_grad()
    net(torch.randn(5, 1, 4)).pow(2).mean().backward()
    opt.step()
