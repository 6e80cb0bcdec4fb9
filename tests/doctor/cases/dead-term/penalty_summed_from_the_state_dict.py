import torch
from torch import nn

torch.manual_seed(0)
net = nn.Linear(4, 2)
opt = torch.optim.Adam(net.parameters())
for _ in range(3):
    penalty = torch.zeros(1)
    for value in net.state_dict().values():  # <-
        penalty += value.pow(2).sum()  # <-
    opt.zero_grad()
    (net(torch.randn(5, 4)).pow(2).mean() + 0.01 * penalty).backward()
    opt.step()
