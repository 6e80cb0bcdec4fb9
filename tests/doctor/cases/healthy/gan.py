"""The fake batch is detached only for the discriminator, and stray discriminator gradients are cleared before use."""

import torch
from torch import nn

torch.manual_seed(0)
gen = nn.Sequential(nn.Linear(4, 12), nn.ReLU(), nn.Linear(12, 3))
disc = nn.Sequential(nn.Linear(3, 12), nn.LeakyReLU(0.2), nn.Linear(12, 1))
gen_opt = torch.optim.Adam(gen.parameters(), lr=2e-3)
disc_opt = torch.optim.Adam(disc.parameters(), lr=2e-3)
bce = nn.BCEWithLogitsLoss()
ones, zeros = torch.ones(16, 1), torch.zeros(16, 1)

for step in range(4):
    fake = gen(torch.randn(16, 4))
    disc.zero_grad()
    bce(disc(torch.rand(16, 3)), ones).backward()
    bce(disc(fake.detach()), zeros).backward()
    disc_opt.step()

    gen.zero_grad()
    gen_loss = bce(disc(fake), ones)
    gen_loss.backward()
    gen_opt.step()
    print(step, gen_loss.item())
