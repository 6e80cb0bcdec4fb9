import torch
from torch import nn

torch.manual_seed(0)
f = nn.Linear(4, 4)
opt = torch.optim.Adam(f.parameters())


def solve(x):
    with torch.no_grad():
        z = torch.zeros_like(x)
        for _ in range(10):
            z = (f(z) + x).tanh()
    z = (f(z) + x).tanh()
    z0 = z.clone().detach().requires_grad_()
    f0 = (f(z0) + x).tanh()
    z.register_hook(lambda grad: grad + torch.autograd.grad(f0, z0, grad, retain_graph=True)[0])
    return z


for _ in range(5):
    opt.zero_grad()
    solve(torch.randn(3, 4)).pow(2).mean().backward()
    opt.step()
