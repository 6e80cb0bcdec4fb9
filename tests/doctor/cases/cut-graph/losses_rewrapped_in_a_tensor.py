"""The per-task losses are copied out of the graph, so no weight changes."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
trunk = nn.Sequential(nn.Linear(8, 16), nn.GELU())
heads = nn.ModuleList(nn.Linear(16, 1) for _ in range(3))
opt = torch.optim.AdamW([*trunk.parameters(), *heads.parameters()], lr=1e-2)
x, targets = torch.randn(20, 8), torch.randn(3, 20, 1)

for step in range(4):
    shared = trunk(x)
    per_task = [F.mse_loss(head(shared), t) for head, t in zip(heads, targets, strict=True)]
    loss = torch.tensor(per_task, requires_grad=True).mean()  # <-
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(f"{step}: {loss.item():.4f}")
