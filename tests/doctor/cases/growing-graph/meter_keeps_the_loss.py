from collections import defaultdict

import torch
from torch import nn

torch.manual_seed(0)


class Meter:
    def __init__(self):
        self.values = defaultdict(list)

    def update(self, **values):
        for key, value in values.items():
            self.values[key].append(value)  # <-


def train():
    net, meter = nn.Linear(4, 1), Meter()
    opt = torch.optim.SGD(net.parameters(), lr=0.1)
    for _ in range(5):
        loss = net(torch.randn(5, 4)).pow(2).mean()
        opt.zero_grad()
        loss.backward()
        opt.step()
        meter.update(loss=loss)  # <-


train()
