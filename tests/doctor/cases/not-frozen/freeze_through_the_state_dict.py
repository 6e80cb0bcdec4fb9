import torch
from torch import nn

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(5, 8), nn.ReLU(), nn.Linear(8, 3))
for name, value in net.state_dict().items():  # <-
    if name.startswith("0"):
        value.requires_grad = False  # <-
opt = torch.optim.Adam(net.parameters())
for _ in range(3):
    opt.zero_grad()
    net(torch.randn(4, 5)).pow(2).mean().backward()
    opt.step()
