import torch
from torch import nn

torch.manual_seed(0)
policy, value = nn.Linear(4, 2), nn.Linear(4, 1)
opt = torch.optim.Adam([*policy.parameters(), *value.parameters()])
for _ in range(3):
    s, returns = torch.randn(6, 4), torch.randn(6)
    advantage = returns - value(s)  # <-
    logp = policy(s).log_softmax(1)[:, 0]
    opt.zero_grad()
    (-(logp * advantage.detach()).mean() + advantage.pow(2).mean()).backward()
    opt.step()
