import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
G, D = nn.Linear(3, 3), nn.Linear(3, 1)
opt = torch.optim.SGD([*G.parameters(), *D.parameters()], lr=0.1)
for _ in range(4):
    opt.zero_grad()
    F.softplus(-D(G(torch.randn(5, 3)))).mean().backward()
    D.zero_grad()
    (F.softplus(D(G(torch.randn(5, 3)).detach())).mean() + F.softplus(-D(torch.randn(5, 3))).mean()).backward()
    opt.step()
