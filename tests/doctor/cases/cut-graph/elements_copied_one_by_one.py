import torch
from torch import nn

torch.manual_seed(0)
enc, head = nn.Linear(4, 2), nn.Linear(2, 1)
opt = torch.optim.Adam([*enc.parameters(), *head.parameters()])
for _ in range(3):
    h, out = enc(torch.randn(3, 4)), torch.zeros(3, 2)
    for i in range(3):
        for j in range(2):
            out[i, j] = max(h[i, j].item(), 0.0)  # <-
    opt.zero_grad()
    head(out).pow(2).mean().backward()
    opt.step()
