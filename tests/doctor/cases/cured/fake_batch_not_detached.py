import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
G = nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 2))
D = nn.Sequential(nn.Linear(2, 16), nn.LeakyReLU(0.2), nn.Linear(16, 1))
opt_g = torch.optim.Adam(G.parameters(), lr=1e-3)
opt_d = torch.optim.Adam(D.parameters(), lr=1e-3)

for step in range(4):
    real = torch.randn(16, 2) + 2
    fake = G(torch.randn(16, 3))

    d_real = F.softplus(-D(real)).mean()
    d_fake = F.softplus(D(fake.detach())).mean()
    opt_d.zero_grad()
    (d_real + d_fake).backward()
    opt_d.step()

    g_loss = F.softplus(-D(fake)).mean()
    opt_g.zero_grad()
    g_loss.backward()
    opt_g.step()
    print(step, g_loss.item())
