import torch
from torch import nn

torch.manual_seed(0)
cell, out = nn.GRUCell(2, 6), nn.Linear(6, 2)
opt = torch.optim.Adam([*cell.parameters(), *out.parameters()])
h = torch.zeros(3, 6)
for _ in range(5):
    outputs, loss = [], 0
    h = h.detach()
    for _ in range(6):
        h = cell(torch.randn(3, 2), h)
        outputs.append(out(h))
        loss += outputs[-1].pow(2).mean()
    opt.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(cell.parameters(), 1.0)
    opt.step()
