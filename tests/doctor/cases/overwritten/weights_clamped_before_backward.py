import torch
from torch import nn

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
opt = torch.optim.SGD(net.parameters(), lr=0.1)
loss = net(torch.randn(5, 4)).sum()
with torch.no_grad():
    for p in net.parameters():
        p.clamp_(-0.1, 0.1)  # <-
loss.backward()
