"""The first loss is finite, but zero distances on the diagonal give NaN gradients and then NaN weights."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
embed = nn.Sequential(nn.Linear(10, 16), nn.ReLU(), nn.Linear(16, 4))
opt = torch.optim.Adam(embed.parameters(), lr=0.01)
x, ids = torch.randn(12, 10), torch.randint(3, (12,))
same = (ids[:, None] == ids[None, :]).float()

for step in range(3):
    e = embed(x)
    diff = e[:, None] - e[None, :]
    dist = diff.pow(2).sum(-1).sqrt()  # <-
    loss = (same * dist + (1 - same) * F.relu(1 - dist)).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
