import torch
import torch.distributions as D
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
cell, post, prior, dec, actor = nn.GRUCell(3, 8), nn.Linear(12, 2), nn.Linear(8, 2), nn.Linear(10, 4), nn.Linear(8, 1)
wm = torch.optim.Adam([p for m in (cell, post, prior, dec) for p in m.parameters()])
ao = torch.optim.Adam(actor.parameters())
for _ in range(5):
    h, z, loss = torch.zeros(4, 8), torch.zeros(4, 2), 0
    for obs in torch.randn(3, 4, 4):
        h = cell(torch.cat([z, torch.randn(4, 1)], 1), h)
        q, p = D.Normal(post(torch.cat([h, obs], 1)), 1.0), D.Normal(prior(h), 1.0)
        z = q.rsample()
        loss = (
            loss
            + F.mse_loss(dec(torch.cat([h, z], 1)), obs)
            + 0.8 * D.kl_divergence(D.Normal(q.loc.detach(), 1.0), p).mean()
            + 0.2 * D.kl_divergence(q, D.Normal(p.loc.detach(), 1.0)).mean()
        )
    wm.zero_grad()
    loss.backward()
    wm.step()
    h, z, gain = h.detach(), z.detach(), 0
    for _ in range(3):
        h = cell(torch.cat([z, D.Normal(actor(h), 0.3).rsample()], 1), h)
        z = D.Normal(prior(h), 1.0).sample()
        gain = gain + dec(torch.cat([h, z], 1))[:, 0].mean()
    ao.zero_grad()
    (-gain).backward()
    ao.step()
