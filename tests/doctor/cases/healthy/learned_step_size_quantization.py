import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
net, scale = nn.Linear(4, 2), nn.Parameter(torch.tensor(0.1))
opt = torch.optim.Adam([*net.parameters(), scale])
for _ in range(4):
    s = (scale - scale * 0.1).detach() + scale * 0.1
    w = (net.weight / s).clamp(-8, 7)
    w = ((w.round() - w).detach() + w) * s
    bits = w.abs().mean()
    opt.zero_grad()
    (F.linear(torch.randn(5, 4), w, net.bias).pow(2).mean() - bits.detach() + bits).backward()
    opt.step()
