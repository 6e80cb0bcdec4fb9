import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
users, items, bias = nn.Embedding(9, 3), nn.Embedding(9, 3), nn.Embedding(9, 1)
opt = torch.optim.Adam(nn.ModuleList([users, items, bias]).parameters())
for _ in range(3):
    u, i = torch.randint(9, (2, 6))
    rating = (users(u) * items(i)).sum(1) + bias(i)  # <-
    opt.zero_grad()
    F.mse_loss(rating, torch.rand(6)).backward()  # <-
    opt.step()
