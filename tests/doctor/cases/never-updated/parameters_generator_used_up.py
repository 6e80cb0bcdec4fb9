import torch
from torch import nn

torch.manual_seed(0)
net, head = nn.Linear(4, 4), nn.Linear(4, 1)
weights = net.parameters()
print(sum(p.numel() for p in weights))  # <-
opt = torch.optim.Adam([{"params": weights}, {"params": head.parameters()}])  # <-
for _ in range(3):
    opt.zero_grad()
    head(net(torch.randn(5, 4))).pow(2).mean().backward()
    opt.step()
