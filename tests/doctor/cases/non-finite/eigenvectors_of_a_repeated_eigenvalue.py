import torch
from torch import nn

torch.manual_seed(0)
scale = nn.Parameter(torch.ones(3))
opt = torch.optim.SGD([scale], lr=0.1)
for _ in range(3):
    _, vectors = torch.linalg.eigh(torch.diag(scale))  # <-
    opt.zero_grad()
    (vectors * torch.randn(3, 3)).sum().backward()
    opt.step()
