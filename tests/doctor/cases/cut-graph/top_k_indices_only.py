import torch
from torch import nn

torch.manual_seed(0)
scorer, head = nn.Linear(4, 1), nn.Linear(4, 2)
opt = torch.optim.Adam([*scorer.parameters(), *head.parameters()])
for _ in range(3):
    tokens = torch.randn(9, 4)
    _, best = scorer(tokens).squeeze(1).topk(3)  # <-
    opt.zero_grad()
    head(tokens[best]).pow(2).mean().backward()
    opt.step()
