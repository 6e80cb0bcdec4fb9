import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.ReLU(), nn.Linear(8, 3))
for name, p in net.named_parameters():
    p.requires_grad = "bias" in name
opt = torch.optim.AdamW(net.parameters())
for _ in range(4):
    opt.zero_grad()
    F.cross_entropy(net(torch.randn(6, 4)), torch.randint(3, (6,))).backward()
    opt.step()
