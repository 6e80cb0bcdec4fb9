import torch
from torch import nn

torch.manual_seed(0)
enc, head = nn.Linear(4, 4), nn.Linear(4, 1)
opt = torch.optim.SGD([{"params": enc.parameters(), "lr": 0.0}, {"params": head.parameters()}], lr=0.1)
for _ in range(5):
    opt.zero_grad()
    head(enc(torch.randn(5, 4))).pow(2).mean().backward()
    opt.step()
