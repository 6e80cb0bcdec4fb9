import torch
from torch import nn

torch.manual_seed(0)
angle, shift = nn.Parameter(torch.tensor(0.3)), nn.Parameter(torch.zeros(2))
opt = torch.optim.SGD([angle, shift], lr=0.1)
for _ in range(3):
    rotation = torch.tensor([[angle.cos(), -angle.sin()], [angle.sin(), angle.cos()]])  # <-
    opt.zero_grad()
    (torch.randn(5, 2) @ rotation + shift - 1).pow(2).mean().backward()
    opt.step()
