import torch
from torch import nn

torch.manual_seed(0)
emb = nn.Embedding(9, 4)
tokens, total = torch.zeros(3, dtype=torch.long), 0
for _ in range(3):
    total = total + emb(tokens).sum()
    tokens += 1  # <-
total.backward()
