import torch
from torch import nn

torch.manual_seed(0)
q, v = nn.Linear(4, 4), nn.Linear(4, 4)
opt = torch.optim.Adam([*q.parameters(), *v.parameters()])
for _ in range(3):
    x = torch.randn(3, 4)
    scores = (q(x) @ x.T) * (1 // 2)  # <-
    opt.zero_grad()
    (scores.softmax(-1) @ v(x)).pow(2).mean().backward()
    opt.step()
