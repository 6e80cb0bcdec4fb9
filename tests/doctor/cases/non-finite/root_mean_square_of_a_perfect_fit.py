import torch
from torch import nn

torch.manual_seed(0)
net = nn.Linear(4, 4)
opt = torch.optim.SGD(net.parameters(), lr=0.1)
start = net.weight.detach().clone()
for _ in range(3):
    drift = torch.sqrt(((net.weight - start) ** 2).sum())  # <-
    opt.zero_grad()
    (net(torch.randn(5, 4)).pow(2).mean() + drift).backward()
    opt.step()
