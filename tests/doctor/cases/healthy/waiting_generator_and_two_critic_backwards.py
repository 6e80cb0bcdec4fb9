import torch
from torch import nn

torch.manual_seed(0)


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs))


def batches(n=6):
    return [(torch.randn(8, 4), torch.randint(2, (8,))) for _ in range(n)]


G, D = mlp(3, 4), mlp(4, 1)
g_opt, d_opt = torch.optim.Adam(G.parameters()), torch.optim.Adam(D.parameters())
for i, (x, _) in enumerate(batches(8)):
    d_opt.zero_grad()
    fake = G(torch.randn(8, 3))
    (-D(x).mean()).backward()
    D(fake).mean().backward()
    d_opt.step()
    g_opt.zero_grad()
    if i % 25 == 24:
        (-D(G(torch.randn(8, 3))).mean()).backward()
        g_opt.step()
