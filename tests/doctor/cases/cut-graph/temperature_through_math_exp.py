import math

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
net = nn.Linear(5, 3)
log_t = nn.Parameter(torch.zeros(()))
opt = torch.optim.Adam([*net.parameters(), log_t])
x, y = torch.randn(8, 5), torch.randint(3, (8,))
for _ in range(3):
    scale = math.exp(log_t)  # <-
    opt.zero_grad()
    F.cross_entropy(net(x) * scale, y).backward()
    opt.step()
