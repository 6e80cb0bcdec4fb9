"""Draw docs/overview.svg, the README's picture: python tools/readme_picture.py"""

from pathlib import Path

import torch
from torch import nn

import splitlab as sl

model = nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 1))
h = model[:2](torch.zeros(16, 4))
received = h.detach().requires_grad_()
loss = nn.functional.mse_loss(model[2](received), torch.zeros(16, 1))
names = {"front": model[0], "back": model[2], "received": received}
sl.graph({"sent": h, "loss": loss}, names).save(Path(__file__).parents[1] / "docs/overview.svg")
