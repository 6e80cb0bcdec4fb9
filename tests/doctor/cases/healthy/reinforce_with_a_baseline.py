import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.act, self.value = nn.Linear(4, 8), nn.Linear(8, 2), nn.Linear(8, 1)
        self.saved = []

    def forward(self, s):
        h = self.body(s).relu()
        return self.act(h).softmax(-1), self.value(h)


policy = Policy()
opt = torch.optim.Adam(policy.parameters())


def choose(s):
    p, v = policy(s)
    dist = torch.distributions.Categorical(p)
    a = dist.sample()
    policy.saved.append((dist.log_prob(a), v))
    return a.item()


for _ in range(5):
    rewards = [float(choose(torch.randn(4))) for _ in range(30)]
    returns = torch.tensor(np.cumsum(rewards[::-1])[::-1].copy(), dtype=torch.float32)
    terms = [-lp * (r - v.item()) + F.smooth_l1_loss(v[0], r) for (lp, v), r in zip(policy.saved, returns, strict=True)]
    opt.zero_grad()
    torch.stack(terms).sum().backward()
    opt.step()
    del policy.saved[:]
for _ in range(2):
    choose(torch.randn(4))
