import torch
from torch import nn

torch.manual_seed(0)
trunk, heads = nn.Linear(4, 8), [nn.Linear(8, 1), nn.Linear(8, 1)]
opts = [torch.optim.Adam(m.parameters()) for m in (trunk, *heads)]
last = {}
for task in (0, 1, 0, 1, 1, 1):
    for opt in opts:
        opt.zero_grad()
    last[task] = heads[task](trunk(torch.randn(6, 4))).pow(2).mean()
    last[task].backward()
    for opt in opts:
        opt.step()
