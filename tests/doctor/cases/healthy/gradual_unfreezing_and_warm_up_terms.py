import torch
from torch import nn

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
aux = nn.Linear(8, 1)
opt = torch.optim.AdamW([*net.parameters(), *aux.parameters()])
for step in range(6):
    h = net[1](net[0](torch.randn(6, 4)))
    h = h.detach() if step < 3 else h
    loss = net[2](h).pow(2).mean() + 0.0 * aux(h).pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
