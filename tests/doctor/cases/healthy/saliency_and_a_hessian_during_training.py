import torch
from torch import nn

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
opt = torch.optim.Adam(net.parameters())
for _ in range(4):
    opt.zero_grad()
    net(torch.randn(6, 4)).pow(2).mean().backward()
    opt.step()
    x = torch.randn(1, 4, requires_grad=True)
    net(x)[0, 0].backward()
    print(x.grad, torch.autograd.functional.hessian(lambda v: net(v).sum(), x))
