import torch
from torch import nn

torch.manual_seed(0)
trunk, heads = nn.Linear(4, 8), nn.ModuleList([nn.Linear(8, 1), nn.Linear(8, 1)])
opt = torch.optim.Adam([*trunk.parameters(), *heads.parameters()])
for _ in range(4):
    h, grads = trunk(torch.randn(6, 4)), []
    weights = opt.param_groups[0]["params"]
    for head in heads:
        opt.zero_grad()
        head(h).pow(2).mean().backward(retain_graph=True)
        grads.append([torch.zeros_like(p) if p.grad is None else p.grad.clone() for p in weights])
    for p, a, b in zip(weights, *grads, strict=True):
        p.grad = a + b
    opt.step()
