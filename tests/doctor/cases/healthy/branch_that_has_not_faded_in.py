import torch
from torch import nn

torch.manual_seed(0)
trunk, a, b = nn.Linear(4, 8), nn.Linear(8, 1), nn.Linear(8, 1)
opt = torch.optim.Adam(nn.ModuleList([trunk, a, b]).parameters())
for step in range(3):
    h = trunk(torch.randn(6, 4))
    fade = min(1.0, step // 100)
    out = (1 - fade) * a(h) + fade * b(h)
    opt.zero_grad()
    out.pow(2).mean().backward()
    opt.step()
