import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(4, 8), nn.Hardtanh(), nn.Linear(8, 3))
opt = torch.optim.Adam(net.parameters())
for _ in range(4):
    real = [p.data.clone() for p in net.parameters()]
    for p in net.parameters():
        p.data.copy_(p.data.sign() * 0.3)
    opt.zero_grad()
    F.cross_entropy(net(torch.randn(6, 4)), torch.randint(3, (6,))).backward()
    for p, value in zip(net.parameters(), real, strict=True):
        p.data.copy_(value)
    opt.step()
