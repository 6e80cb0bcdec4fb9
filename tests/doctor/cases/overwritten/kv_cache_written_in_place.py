import torch
from torch import nn

torch.manual_seed(0)
key, query = nn.Linear(4, 4), nn.Linear(4, 4)
cache, total = torch.zeros(3, 4), 0
for t in range(3):
    x = torch.randn(4)
    cache[t] = key(x)  # <-
    total = total + (cache[: t + 1] @ query(x)).softmax(0)[0]
total.backward()
