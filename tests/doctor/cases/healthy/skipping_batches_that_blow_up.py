import math

import torch
from torch import nn

torch.manual_seed(0)
net = nn.Linear(4, 1)
opt = torch.optim.SGD(net.parameters(), lr=0.1)
for step in range(6):
    opt.zero_grad()
    (net(torch.randn(6, 4)).pow(2).mean() * (math.inf if step == 2 else 1)).backward()
    if not nn.utils.clip_grad_norm_(net.parameters(), 1.0).isfinite():
        continue
    opt.step()
