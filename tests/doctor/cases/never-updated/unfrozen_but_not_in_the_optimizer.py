import torch
from torch import nn

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))
net[0].requires_grad_(False)
opt = torch.optim.Adam(p for p in net.parameters() if p.requires_grad)  # <-
for step in range(6):
    if step == 2:
        net[0].requires_grad_(True)  # <-
    opt.zero_grad()
    net(torch.randn(5, 4)).pow(2).mean().backward()
    opt.step()
