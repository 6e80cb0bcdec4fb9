import torch
from torch import nn

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
opt = torch.optim.Adam(net.parameters())
net(torch.randn(2, 4)).sum().backward()
for _ in range(3):
    opt.zero_grad()
    for i in range(5):
        (net(torch.randn(5, 4)).pow(2).mean() / 4).backward()
        if (i + 1) % 4 == 0:
            opt.step()
            opt.zero_grad()
