import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
D = nn.Linear(4, 1)
opt = torch.optim.SGD(D.parameters(), lr=0.1)
for _ in range(3):
    D.zero_grad()
    F.softplus(-D(torch.randn(5, 4))).mean().backward()
    D.zero_grad()  # <-
    F.softplus(D(torch.randn(5, 4))).mean().backward()
    opt.step()
