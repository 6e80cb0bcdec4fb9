import torch
from torch import nn

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 1))
for _ in range(3):
    for layer in net[::2]:
        layer.reset_parameters()
    opt = torch.optim.Adam(net.parameters())
    for _ in range(3):
        loss = net(torch.randn(5, 4)).pow(2).mean()
        opt.zero_grad()
        loss.backward()
        opt.step()
