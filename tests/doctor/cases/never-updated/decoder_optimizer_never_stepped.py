import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
enc, dec = nn.Linear(4, 2), nn.Linear(2, 4)
oe, od = torch.optim.Adam(enc.parameters()), torch.optim.Adam(dec.parameters())  # <-
for _ in range(4):
    x = torch.randn(5, 4)
    oe.zero_grad()
    od.zero_grad()
    F.mse_loss(dec(enc(x)), x).backward()  # <-
    oe.step()  # <-
