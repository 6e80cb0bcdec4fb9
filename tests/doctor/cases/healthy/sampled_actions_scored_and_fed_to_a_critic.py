import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
actor, critic = nn.Linear(4, 2), nn.Linear(6, 1)
opt = torch.optim.Adam([*actor.parameters(), *critic.parameters()])
for _ in range(4):
    state = torch.randn(8, 4)
    policy = torch.distributions.Normal(actor(state), 0.5)
    action = policy.sample()
    value = critic(torch.cat([state, action], 1)).squeeze(1)
    loss = F.mse_loss(value, -action.square().sum(1)) - (policy.log_prob(action).sum(1) * value.detach()).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
