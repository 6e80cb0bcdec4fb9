import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
policy, value = nn.Linear(4, 3), nn.Linear(4, 1)
opt = torch.optim.Adam([*policy.parameters(), *value.parameters()])
for _ in range(2):
    s, ret = torch.randn(12, 4), torch.randn(12)
    with torch.no_grad():
        dist = torch.distributions.Categorical(logits=policy(s))
        a = dist.sample()
        old, adv = dist.log_prob(a), ret - value(s).squeeze(1)
    for _ in range(3):
        dist = torch.distributions.Categorical(logits=policy(s))
        logp = dist.log_prob(a)
        ratio = (logp - old).exp()
        loss = -torch.min(ratio * adv, ratio.clamp(0.8, 1.2) * adv).mean() + 0.1 * (old - logp).mean()
        loss = loss + F.mse_loss(value(s).squeeze(1), ret) - 0.01 * dist.entropy().mean()
        opt.zero_grad()
        loss.backward()
        opt.step()
