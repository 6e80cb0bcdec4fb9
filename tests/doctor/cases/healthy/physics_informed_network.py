import torch
from torch import nn

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1))
x = torch.linspace(0, 1, 9)[:, None].requires_grad_()
opt = torch.optim.Adam(net.parameters())
for _ in range(5):
    u = net(x)
    (du,) = torch.autograd.grad(u, x, torch.ones_like(u), create_graph=True)
    (ddu,) = torch.autograd.grad(du, x, torch.ones_like(du), create_graph=True)
    opt.zero_grad()
    ((ddu + x.sin()).pow(2).mean() + du[0].pow(2).sum()).backward()
    opt.step()
