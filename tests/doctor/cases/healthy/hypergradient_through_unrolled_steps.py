import torch
from torch import nn

torch.manual_seed(0)
rate, start = nn.Parameter(torch.tensor(0.1)), nn.Linear(3, 1)
opt = torch.optim.Adam([rate])
x = torch.randn(6, 3)
for _ in range(4):
    w = start.weight.detach().clone().requires_grad_()
    for _ in range(5):
        (g,) = torch.autograd.grad((x @ w.T - 1).pow(2).mean(), w, create_graph=True)
        w = w - rate * g
    opt.zero_grad()
    (x @ w.T - 1).pow(2).mean().backward()
    opt.step()
