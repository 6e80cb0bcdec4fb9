import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(5, 8), nn.ReLU(), nn.Linear(8, 2))
opt = torch.optim.SGD(net.parameters(), lr=0.1)
x, y = torch.randn(8, 5), torch.randint(2, (8,))
for _ in range(3):
    l1 = sum(p.data.abs().sum() for p in net.parameters())  # <-
    loss = F.cross_entropy(net(x), y) + 1e-3 * l1
    opt.zero_grad()
    loss.backward()
    opt.step()
