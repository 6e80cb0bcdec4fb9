import math

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


def terms(out, y):
    high, low = out.max().item(), out.min().item()  # <-
    return {"fit": F.cross_entropy(out, y), "range": math.sqrt(high - low)}


model = nn.Linear(4, 2)
opt = torch.optim.Adam(model.parameters())
for _ in range(4):
    losses = terms(model(torch.randn(8, 4)), torch.randint(2, (8,)))
    opt.zero_grad()
    sum(losses.values()).backward()
    opt.step()
