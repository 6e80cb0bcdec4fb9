import torch
from torch import nn

torch.manual_seed(0)
enc, head = nn.Linear(4, 2), nn.Linear(2, 1)
opt = torch.optim.Adam([*enc.parameters(), *head.parameters()])
for _ in range(3):
    h = (enc(torch.randn(3, 4)) * 100).to(torch.int8)  # <-
    opt.zero_grad()
    head(h / 100).pow(2).mean().backward()
    opt.step()
