import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
emb, head = nn.Embedding(9, 4), nn.Linear(4, 2)
opt = torch.optim.AdamW([*emb.parameters(), *head.parameters()])
for _ in range(4):
    ids, y = torch.randint(9, (5,)), torch.randint(2, (5,))
    F.cross_entropy(head(emb(ids)), y).backward()
    backup = emb.weight.data.clone()
    emb.weight.data.add_(emb.weight.grad / emb.weight.grad.norm())
    F.cross_entropy(head(emb(ids)), y).backward()
    emb.weight.data = backup
    opt.step()
    opt.zero_grad()
