import torch
from torch import nn

torch.manual_seed(0)
G, D = (
    nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 3)),
    nn.Sequential(nn.Linear(3, 8), nn.LeakyReLU(), nn.Linear(8, 1)),
)
og, od = torch.optim.Adam(G.parameters()), torch.optim.Adam(D.parameters())
for _ in range(4):
    for _ in range(3):
        real, fake = torch.randn(8, 3), G(torch.randn(8, 3)).detach()
        t = torch.rand(8, 1)
        mix = (t * real + (1 - t) * fake).requires_grad_()
        (slope,) = torch.autograd.grad(D(mix).sum(), mix, create_graph=True)
        od.zero_grad()
        (D(fake).mean() - D(real).mean() + 10 * (slope.norm(dim=1) - 1).pow(2).mean()).backward()
        od.step()
    og.zero_grad()
    (-D(G(torch.randn(8, 3))).mean()).backward()
    og.step()
