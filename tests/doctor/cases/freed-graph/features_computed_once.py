import torch
from torch import nn

torch.manual_seed(0)
enc, head = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), nn.Linear(4, 1)
opt = torch.optim.Adam(head.parameters())
feats = enc(torch.randn(9, 4))  # <-
for _ in range(3):
    opt.zero_grad()
    head(feats).pow(2).mean().backward()
    opt.step()
