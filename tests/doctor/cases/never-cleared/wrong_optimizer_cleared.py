import torch
from torch import nn

torch.manual_seed(0)
a, b = nn.Linear(4, 4), nn.Linear(4, 1)
oa, ob = torch.optim.SGD(a.parameters(), lr=0.1), torch.optim.SGD(b.parameters(), lr=0.1)
for _ in range(3):
    oa.zero_grad()  # <-
    b(a(torch.randn(5, 4))).pow(2).mean().backward()  # <-
    oa.step()
    ob.step()  # <-
