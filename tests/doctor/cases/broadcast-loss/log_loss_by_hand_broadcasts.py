import torch
from torch import nn

torch.manual_seed(0)
net = nn.Linear(4, 1)
opt = torch.optim.SGD(net.parameters(), lr=0.1)
for _ in range(3):
    p, y = net(torch.randn(6, 4)).sigmoid(), torch.rand(6).round()
    loss = -(y * p.log() + (1 - y) * (1 - p).log()).mean()  # <-
    opt.zero_grad()
    loss.backward()
    opt.step()
