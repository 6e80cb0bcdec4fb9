import torch
from torch import nn

torch.manual_seed(0)
G, D = nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))
og, od = torch.optim.Adam(G.parameters()), torch.optim.Adam(D.parameters())
for step in range(10):
    fake = G(torch.randn(8, 4))
    od.zero_grad()
    (D(fake).mean() - D(torch.randn(8, 4)).mean()).backward()
    od.step()
    og.zero_grad()
    if step % 5 == 0:
        (-D(G(torch.randn(8, 4))).mean()).backward()
        og.step()
