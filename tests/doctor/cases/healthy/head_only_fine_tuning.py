import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2))
opt = torch.optim.SGD(net[4].parameters(), lr=0.1)
for _ in range(4):
    opt.zero_grad()
    F.cross_entropy(net(torch.randn(6, 4)), torch.randint(2, (6,))).backward()
    opt.step()
