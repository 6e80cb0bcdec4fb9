import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
enc, bank = nn.Linear(4, 4), torch.randn(8, 4)
opt = torch.optim.Adam(enc.parameters())
for step in range(4):
    q = F.normalize(enc(torch.randn(2, 4)), dim=1)
    opt.zero_grad()
    (q @ bank.clone().T).logsumexp(1).mean().backward()
    opt.step()
    bank[2 * step : 2 * step + 2] = q  # <-
