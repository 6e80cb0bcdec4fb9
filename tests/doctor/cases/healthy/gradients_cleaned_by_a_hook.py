import torch
from torch import nn

torch.manual_seed(0)
net = nn.Linear(4, 4)
for p in net.parameters():
    p.register_hook(torch.nan_to_num)
opt = torch.optim.Adam(net.parameters())
for _ in range(3):
    e = net(torch.randn(3, 4))
    opt.zero_grad()
    ((e[:, None] - e).pow(2).sum(-1).sqrt().mean() + e.mean()).backward()
    opt.step()
