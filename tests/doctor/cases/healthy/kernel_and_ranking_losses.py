import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
net = nn.Linear(4, 1)
opt = torch.optim.Adam(net.parameters())
for _ in range(3):
    good, bad = net(torch.randn(6, 4)), net(torch.randn(6, 4)).squeeze(1)
    a, b = net(torch.randn(6, 4)).expand(6, 3), torch.randn(6, 3)
    distances = a.pow(2).sum(1, keepdim=True) + b.pow(2).sum(1) - 2 * a @ b.T
    opt.zero_grad()
    (F.relu(1 - (good - bad)).mean() + distances.mean()).backward()
    opt.step()
