import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
enc, dec = nn.Linear(6, 4), nn.Linear(4, 6)
opt = torch.optim.Adam([*enc.parameters(), *dec.parameters()])
x = torch.randn(10, 6)
for _ in range(3):
    q = torch.round(enc(x) * 8) / 8  # <-
    opt.zero_grad()
    F.mse_loss(dec(q), x).backward()
    opt.step()
