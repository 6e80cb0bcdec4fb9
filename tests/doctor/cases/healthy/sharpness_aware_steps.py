import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
opt = torch.optim.SGD(net.parameters(), lr=0.1)
for _ in range(4):
    x, y = torch.randn(6, 4), torch.randint(2, (6,))
    F.cross_entropy(net(x), y).backward()
    with torch.no_grad():
        moves = [0.05 * p.grad for p in net.parameters()]
        for p, move in zip(net.parameters(), moves, strict=True):
            p.add_(move)
    opt.zero_grad()
    F.cross_entropy(net(x), y).backward()
    with torch.no_grad():
        for p, move in zip(net.parameters(), moves, strict=True):
            p.sub_(move)
    opt.step()
    opt.zero_grad()
