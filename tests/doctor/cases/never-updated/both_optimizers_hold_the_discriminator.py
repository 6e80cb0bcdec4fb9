import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
G, D = nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))
od = torch.optim.Adam(D.parameters())
og = torch.optim.Adam(D.parameters())  # <-
for _ in range(4):
    od.zero_grad()
    (F.softplus(D(G(torch.randn(8, 4)).detach())).mean() + F.softplus(-D(torch.randn(8, 4))).mean()).backward()
    od.step()
    og.zero_grad()
    F.softplus(-D(G(torch.randn(8, 4)))).mean().backward()
    og.step()
