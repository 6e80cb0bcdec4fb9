from dataclasses import dataclass

import torch
from torch import nn

torch.manual_seed(0)


@dataclass(slots=True)
class Record:
    step: int
    loss: object


net, records = nn.Linear(4, 2), []
opt = torch.optim.SGD(net.parameters(), lr=0.1)
for step in range(5):
    loss = net(torch.randn(5, 4)).pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    records += [Record(step, loss)]  # <-
