import torch
from torch import nn

torch.manual_seed(0)
net = nn.Linear(4, 8)
opt = torch.optim.SGD(net.parameters(), lr=0.1)
for _ in range(3):
    h = net(torch.randn(9, 4) * 200)
    grown = torch.log(1 + torch.exp(h))  # <-
    opt.zero_grad()
    torch.where(h > 20, h, grown).mean().backward()
    opt.step()
