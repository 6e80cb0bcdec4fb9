import torch
from torch import nn

torch.manual_seed(0)
emb, head = nn.Embedding(20, 4, sparse=True), nn.LazyLinear(1)
head(torch.zeros(1, 4))
o1, o2 = torch.optim.SparseAdam(emb.parameters()), torch.optim.Adam(head.parameters())
for _ in range(4):
    o1.zero_grad()
    o2.zero_grad()
    head(emb(torch.randint(20, (6,)))).pow(2).mean().backward()
    o1.step()
    o2.step()
