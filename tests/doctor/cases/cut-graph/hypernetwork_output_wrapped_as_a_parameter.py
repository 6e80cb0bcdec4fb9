import torch
from torch import nn

torch.manual_seed(0)
hyper, layer = nn.Linear(3, 8), nn.Linear(4, 2, bias=False)
opt = torch.optim.Adam(hyper.parameters())
for _ in range(3):
    layer.weight = nn.Parameter(hyper(torch.randn(3)).view(2, 4))  # <-
    opt.zero_grad()
    layer(torch.randn(5, 4)).pow(2).mean().backward()
    opt.step()
