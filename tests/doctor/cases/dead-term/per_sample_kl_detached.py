import torch
from torch import nn

torch.manual_seed(0)
enc, dec = nn.Linear(4, 2), nn.Linear(2, 4)
opt = torch.optim.Adam([*enc.parameters(), *dec.parameters()])
for _ in range(3):
    x = torch.randn(5, 4)
    mu = enc(x)
    likelihood = -(dec(mu) - x).pow(2).sum(1)
    kl = 0.5 * mu.detach().pow(2).sum(1)  # <-
    opt.zero_grad()
    (-(likelihood - kl).mean()).backward()
    opt.step()
