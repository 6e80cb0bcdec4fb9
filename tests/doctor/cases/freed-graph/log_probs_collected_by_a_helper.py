import torch
from torch import nn

torch.manual_seed(0)
policy = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
opt = torch.optim.Adam(policy.parameters())
saved = []


def act(state):
    dist = torch.distributions.Categorical(logits=policy(state))
    action = dist.sample()
    saved.append(dist.log_prob(action))  # <-
    return action.item()


for _ in range(3):
    for state in torch.randn(3, 4):
        act(state)
    opt.zero_grad()
    (-torch.stack(saved).sum()).backward()
    opt.step()
