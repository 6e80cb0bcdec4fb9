import torch
from torch import nn

torch.manual_seed(0)
q = nn.Linear(4, 4)
x = torch.randn(5, 4)
w = torch.softmax(q(x) @ x.T, -1)
w[:, 3:] = 0  # <-
(w @ x).sum().backward()
