import torch
from torch import nn

torch.manual_seed(0)
energy = nn.Sequential(nn.Linear(2, 8), nn.SiLU(), nn.Linear(8, 1))
opt = torch.optim.Adam(energy.parameters())
for _ in range(4):
    x = torch.randn(6, 2, requires_grad=True)
    for _ in range(4):
        energy(x).sum().backward()
        x.data.add_(-0.1 * x.grad.data + 0.01 * torch.randn_like(x))
        x.grad.zero_()
    opt.zero_grad()
    (energy(torch.randn(6, 2) + 1).mean() - energy(x.detach()).mean()).backward()
    opt.step()
