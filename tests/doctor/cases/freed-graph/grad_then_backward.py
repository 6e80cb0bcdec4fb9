import torch
from torch import nn

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1))
x = torch.rand(9, 1, requires_grad=True)
u = net(x)
(du,) = torch.autograd.grad(u.sum(), x)  # <-
(du - u).pow(2).mean().backward()
