import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
D = nn.Sequential(nn.Linear(3, 8), nn.LeakyReLU(0.2), nn.Linear(8, 1))
opt = torch.optim.Adam(D.parameters())
for step in range(6):
    D.zero_grad()
    (F.relu(1 - D(torch.randn(8, 3))).mean() + F.relu(1 + D(torch.randn(8, 3))).mean()).backward()
    opt.step()
    if step % 2 == 0:
        real = torch.randn(8, 3, requires_grad=True)
        out = D(real)
        (slope,) = torch.autograd.grad(out.sum(), real, create_graph=True)
        D.zero_grad()
        (slope.pow(2).sum(1).mean() + 0 * out[0]).backward()
        opt.step()
