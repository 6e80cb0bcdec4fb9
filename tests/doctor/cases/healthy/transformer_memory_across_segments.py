import torch
from torch import nn

torch.manual_seed(0)
layer, memory = nn.MultiheadAttention(4, 2), torch.zeros(3, 1, 4)
opt = torch.optim.Adam(layer.parameters())
for _ in range(5):
    x = torch.randn(3, 1, 4)
    context = torch.cat([memory, x])
    out, _ = layer(x, context, context)
    with torch.no_grad():
        memory = torch.cat([memory, out])[-3:]
    opt.zero_grad()
    out.pow(2).mean().backward()
    opt.step()
