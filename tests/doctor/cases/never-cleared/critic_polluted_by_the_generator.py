import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
G, D = nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))
og, od = torch.optim.Adam(G.parameters()), torch.optim.Adam(D.parameters())
for _ in range(4):
    og.zero_grad()
    od.zero_grad()  # <-
    fake = G(torch.randn(8, 4))
    F.softplus(-D(fake)).mean().backward()  # <-
    og.step()
    (F.softplus(D(fake.detach())).mean() + F.softplus(-D(torch.randn(8, 4))).mean()).backward()  # <-
    od.step()
