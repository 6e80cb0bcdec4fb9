import math

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2))
opt = torch.optim.SGD(net.parameters(), lr=0.1)
x = torch.randn(6, 4)
x[2, 1] = math.nan  # <-
for _ in range(3):
    logits = net(x)  # <-
    loss = F.cross_entropy(logits, torch.randint(2, (6,)))
    opt.zero_grad()
    loss.backward()
    opt.step()
