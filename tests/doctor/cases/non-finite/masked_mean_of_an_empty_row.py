import torch
from torch import nn

torch.manual_seed(0)
net = nn.Linear(4, 4)
opt = torch.optim.SGD(net.parameters(), lr=0.1)
for step in range(5):
    mask = torch.ones(3, 5, 1)
    mask[0] = step != 3
    pooled = (net(torch.randn(3, 5, 4)) * mask).sum(1) / mask.sum(1)  # <-
    opt.zero_grad()
    pooled.nan_to_num().pow(2).mean().backward()
    opt.step()
