import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
net = nn.Linear(4, 3)
opt = torch.optim.Adam(net.parameters())
for _ in range(3):
    out = net(torch.randn(5, 4))
    pull = torch.tensor([row.pow(2).sum() for row in out]).mean()  # <-
    opt.zero_grad()
    (F.cross_entropy(out, torch.randint(3, (5,))) + pull / 10).backward()
    opt.step()
