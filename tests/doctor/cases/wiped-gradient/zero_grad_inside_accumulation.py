import torch
from torch import nn

torch.manual_seed(0)
net = nn.Linear(4, 1)
opt = torch.optim.SGD(net.parameters(), lr=0.1)
for i in range(8):
    opt.zero_grad()  # <-
    (net(torch.randn(5, 4)).pow(2).mean() / 4).backward()
    if (i + 1) % 4 == 0:
        opt.step()
