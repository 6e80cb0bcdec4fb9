"""Several backwards per step and zero_grad after the step are intended."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2))
opt = torch.optim.SGD(model.parameters(), lr=0.1)
xs, ys = torch.randn(6, 8, 8), torch.randint(2, (6, 8))
every, running = 2, 0.0

for i, (x, y) in enumerate(zip(xs, ys, strict=True)):
    loss = F.cross_entropy(model(x), y) / every
    loss.backward()
    running += loss.detach()
    if (i + 1) % every == 0:
        opt.step()
        opt.zero_grad()
print(running / 3)
