import torch
from torch import nn

torch.manual_seed(0)
w = nn.Parameter(torch.ones(3))
opt = torch.optim.SGD([w], lr=0.01)
for _ in range(5):
    opt.zero_grad()
    (w - 1.0000001).pow(2).mean().backward()
    opt.step()
