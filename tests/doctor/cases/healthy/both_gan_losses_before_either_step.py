import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
G, D = nn.Linear(3, 3), nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
og, od = torch.optim.Adam(G.parameters()), torch.optim.Adam(D.parameters())
for _ in range(5):
    og.zero_grad()
    od.zero_grad()
    for _ in range(2):
        fake = D(G(torch.randn(5, 3)))
        (F.softplus(fake).mean() + F.softplus(-D(torch.randn(5, 3))).mean()).backward(
            inputs=list(D.parameters()), retain_graph=True
        )
        F.softplus(-fake).mean().backward(inputs=list(G.parameters()))
    od.step()
    og.step()
