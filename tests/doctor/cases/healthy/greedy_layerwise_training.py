import torch
from torch import nn

torch.manual_seed(0)
layers = [nn.Linear(4, 4) for _ in range(3)]
opts = [torch.optim.Adam(layer.parameters()) for layer in layers]
for _ in range(4):
    h = torch.randn(6, 4)
    for layer, opt in zip(layers, opts, strict=True):
        h = layer(h.detach()).tanh()
        opt.zero_grad()
        (h.pow(2).mean() - 1).abs().backward()
        opt.step()
