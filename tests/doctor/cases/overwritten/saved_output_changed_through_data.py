import torch
from torch import nn

torch.manual_seed(0)
net = nn.Linear(4, 4)
opt = torch.optim.SGD(net.parameters(), lr=0.1)
for _ in range(3):
    p = torch.sigmoid(net(torch.randn(5, 4)))
    loss = (p - 1).pow(2).mean()
    p.data.round_()  # <-
    opt.zero_grad()
    loss.backward()
    opt.step()
