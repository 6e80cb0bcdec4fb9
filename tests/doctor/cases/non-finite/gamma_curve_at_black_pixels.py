import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
net = nn.Conv2d(1, 1, 1)
opt = torch.optim.SGD(net.parameters(), lr=0.1)
for _ in range(3):
    x = torch.randn(1, 1, 4, 4)
    out = net(x) - 0.5
    shown = (out * (out > 0)) ** (1 / 2.2)  # <-
    opt.zero_grad()
    F.l1_loss(shown, x).backward()
    opt.step()
