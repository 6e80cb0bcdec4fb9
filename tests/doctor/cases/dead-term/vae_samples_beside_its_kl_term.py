import torch
from torch import nn

torch.manual_seed(0)
encoder, decoder = nn.Linear(6, 4), nn.Linear(2, 6)
opt = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()])
for _ in range(4):
    x = torch.rand(8, 6)
    mean, spread = encoder(x).chunk(2, 1)
    posterior = torch.distributions.Normal(mean, spread.exp())
    z = posterior.sample()  # <-
    kl = torch.distributions.kl_divergence(posterior, torch.distributions.Normal(0.0, 1.0)).sum(1)
    opt.zero_grad()
    ((decoder(z) - x).square().sum(1) + kl).mean().backward()
    opt.step()
