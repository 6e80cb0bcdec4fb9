import torch
from torch import nn

torch.manual_seed(0)
net = nn.Linear(4, 4)
e = net(torch.randn(5, 4))
e /= e.norm(dim=1, keepdim=True)  # <-
(e @ e.T).sum().backward()
