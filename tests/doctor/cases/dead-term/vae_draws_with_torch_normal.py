import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
encoder, decoder = nn.Linear(6, 4), nn.Linear(2, 6)
opt = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()])
for _ in range(4):
    x = torch.rand(8, 6)
    mean, logvar = encoder(x).chunk(2, 1)
    z = torch.normal(mean, (0.5 * logvar).exp())  # <-
    loss = F.mse_loss(decoder(z), x) - 0.5 * (1 + logvar - mean**2 - logvar.exp()).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
