import torch
from torch import nn

torch.manual_seed(0)
G, D = nn.Linear(4, 4), nn.Linear(4, 1)
og, od = torch.optim.Adam(G.parameters()), torch.optim.Adam(D.parameters())
for _ in range(4):
    od.zero_grad()
    (D(G(torch.randn(8, 4)).detach()).mean() - D(torch.randn(8, 4)).mean()).backward()
    od.step()
    og.zero_grad()
    (-D(G(torch.randn(8, 4))).mean()).backward()  # <-
    od.step()  # <-
