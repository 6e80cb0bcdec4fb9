import torch
from torch import nn

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
opt = torch.optim.Adam(net.parameters())
total = 0  # <-
for _ in range(3):
    for _ in range(2):
        total = total + net(torch.randn(3, 4)).pow(2).mean()  # <-
    opt.zero_grad()
    total.backward()
    opt.step()
