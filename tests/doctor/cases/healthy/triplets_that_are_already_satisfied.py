import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
emb, extra = nn.Linear(4, 4), nn.Linear(4, 4)
opt = torch.optim.Adam([*emb.parameters(), *extra.parameters()])
for _ in range(3):
    a = torch.randn(5, 4)
    triplet = F.triplet_margin_loss(emb(a), emb(a + 0.001), emb(a + 50), margin=0.1)
    opt.zero_grad()
    (triplet + extra(emb(a)).pow(2).mean()).backward()
    opt.step()
