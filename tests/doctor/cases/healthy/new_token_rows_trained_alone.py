import torch
from torch import nn

torch.manual_seed(0)
emb, head = nn.Embedding(9, 4), nn.Linear(4, 2).requires_grad_(False)
opt = torch.optim.Adam(emb.parameters())
for _ in range(4):
    opt.zero_grad()
    head(emb(torch.arange(9))).pow(2).mean().backward()
    emb.weight.grad[:7].zero_()
    emb.weight.grad.data[0, :] = 0
    opt.step()
