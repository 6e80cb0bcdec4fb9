import torch
from torch import nn

torch.manual_seed(0)


class Meter:
    def __init__(self):
        self.sum = 0.0

    def update(self, value):
        self.sum += value.item()


body, head, probe = nn.Linear(4, 6), nn.Linear(6, 2), nn.Linear(6, 1)
opt, meter = torch.optim.Adam(nn.ModuleList([body, head, probe]).parameters()), Meter()
for _ in range(4):
    h = body(torch.randn(8, 4))
    meter.update(probe(h).mean())
    opt.zero_grad()
    head(h).square().sum().backward()
    opt.step()
