import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs))


def batches(n=6):
    return [(torch.randn(8, 4), torch.randint(2, (8,))) for _ in range(n)]


enc, dec = mlp(4, 2), mlp(2, 4)
enc_opt, dec_opt = torch.optim.Adam(enc.parameters()), torch.optim.Adam(dec.parameters())
for x, _ in batches():
    enc_opt.zero_grad()
    dec_opt.zero_grad()
    F.mse_loss(dec(enc(x)), x).backward()  # <-
    dec_opt.step()
