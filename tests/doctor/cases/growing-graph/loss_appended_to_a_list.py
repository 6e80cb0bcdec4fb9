"""The history keeps every step's graph nodes alive (their saved tensors are already freed)."""

import torch
from torch import nn

torch.manual_seed(0)
picture = torch.rand(40, 40)
left = nn.Parameter(torch.randn(40, 5) * 0.1)
right = nn.Parameter(torch.randn(5, 40) * 0.1)
opt = torch.optim.Adam([left, right], lr=0.05)
history = []

for _it in range(6):
    opt.zero_grad()
    loss = (torch.sigmoid(left @ right) - picture).pow(2).mean()
    loss.backward()
    opt.step()
    history.append(loss)  # <-

print("best", min(history))
