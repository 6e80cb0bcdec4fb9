import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
enc, book, dec = nn.Linear(6, 3), nn.Embedding(8, 3), nn.Linear(3, 6)
opt = torch.optim.Adam(nn.ModuleList([enc, book, dec]).parameters())
for _ in range(4):
    x = torch.randn(10, 6)
    z = enc(x)
    q = book(torch.cdist(z, book.weight).argmin(1))
    loss = F.mse_loss(dec(z + (q - z).detach()), x) + F.mse_loss(q, z.detach()) + 0.25 * F.mse_loss(z, q.detach())
    opt.zero_grad()
    loss.backward()
    opt.step()
