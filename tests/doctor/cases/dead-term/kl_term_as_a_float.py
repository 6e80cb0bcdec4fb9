import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.enc, self.dec = nn.Linear(8, 6), nn.Linear(3, 8)

    def forward(self, x):
        mu, logvar = self.enc(x).chunk(2, -1)
        return self.dec(mu + torch.randn_like(mu) * (0.5 * logvar).exp()), mu, logvar


vae = VAE()
opt = torch.optim.Adam(vae.parameters(), lr=0.01)
for _ in range(4):
    x = torch.randn(16, 8)
    out, mu, logvar = vae(x)
    rec = F.mse_loss(out, x)
    kl = (-0.5 * (1 + logvar - mu**2 - logvar.exp()).mean()).item()  # <-
    print(rec.item(), kl)
    loss = rec + 0.1 * kl  # <-
    opt.zero_grad()
    loss.backward()
    opt.step()
