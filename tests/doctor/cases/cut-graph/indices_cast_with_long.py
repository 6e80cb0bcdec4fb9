import torch
from torch import nn

torch.manual_seed(0)
offset, table = nn.Linear(3, 1), nn.Embedding(10, 2)
opt = torch.optim.Adam([*offset.parameters(), *table.parameters()])
for _ in range(3):
    position = (offset(torch.randn(5, 3)).sigmoid() * 9).long()  # <-
    opt.zero_grad()
    table(position).pow(2).mean().backward()
    opt.step()
