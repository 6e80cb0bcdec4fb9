import copy

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
actor = nn.Linear(3, 2)
q1, q2 = (
    nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1)),
    nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1)),
)
lagging = copy.deepcopy(q1)
log_alpha = torch.zeros(1, requires_grad=True)
oa, oq, ot = (
    torch.optim.Adam(actor.parameters()),
    torch.optim.Adam([*q1.parameters(), *q2.parameters()]),
    torch.optim.Adam([log_alpha]),
)


def act(s):
    mu, log_std = actor(s).chunk(2, 1)
    dist = torch.distributions.Normal(mu, log_std.clamp(-5, 2).exp())
    u = dist.rsample()
    return u.tanh(), dist.log_prob(u) - torch.log(1 - u.tanh() ** 2 + 1e-6)


for step in range(6):
    s, a, r = torch.randn(8, 3), torch.randn(8, 1), torch.randn(8, 1)
    alpha = log_alpha.exp().item()
    with torch.no_grad():
        a2, logp2 = act(s)
        y = r + 0.9 * (lagging(torch.cat([s, a2], 1)) - alpha * logp2)
    oq.zero_grad()
    (F.mse_loss(q1(torch.cat([s, a], 1)), y) + F.mse_loss(q2(torch.cat([s, a], 1)), y)).backward()
    oq.step()
    if step % 2:
        pi, logp = act(s)
        oa.zero_grad()
        (alpha * logp - torch.min(q1(torch.cat([s, pi], 1)), q2(torch.cat([s, pi], 1)))).mean().backward()
        oa.step()
        ot.zero_grad()
        (-log_alpha * (logp.detach() - 1)).mean().backward()
        ot.step()
    for p, t in zip(q1.parameters(), lagging.parameters(), strict=True):
        t.data.copy_(0.99 * t.data + 0.01 * p.data)
