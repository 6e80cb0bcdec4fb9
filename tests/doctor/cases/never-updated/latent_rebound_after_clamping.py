import torch
from torch import nn

torch.manual_seed(0)
gen = nn.Linear(3, 5).requires_grad_(False)
z = torch.randn(1, 3, requires_grad=True)
opt = torch.optim.Adam([z], lr=0.1)
for _ in range(5):
    opt.zero_grad()
    gen(z).pow(2).mean().backward()
    opt.step()
    z = z.clamp(-1, 1).detach().requires_grad_()  # <-
