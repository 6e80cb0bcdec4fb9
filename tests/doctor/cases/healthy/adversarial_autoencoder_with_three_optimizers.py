import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
enc, dec, disc = nn.Linear(4, 2), nn.Linear(2, 4), nn.Linear(2, 1)
opts = [torch.optim.Adam(m.parameters()) for m in (enc, dec, enc, disc)]


def clear():
    for m in (enc, dec, disc):
        m.zero_grad()


for _ in range(4):
    x = torch.randn(5, 4)
    F.mse_loss(dec(enc(x)), x).backward()
    opts[0].step()
    opts[1].step()
    clear()
    enc.eval()
    (F.softplus(disc(enc(x))).mean() + F.softplus(-disc(torch.randn(5, 2))).mean()).backward()
    opts[3].step()
    clear()
    enc.train()
    F.softplus(-disc(enc(x))).mean().backward()
    opts[2].step()
    clear()
