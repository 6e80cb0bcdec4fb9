import torch
from torch import nn

torch.manual_seed(0)
actor, critic = nn.Sequential(nn.Linear(3, 2), nn.Tanh()), nn.Linear(2, 1)
opt = torch.optim.Adam(critic.parameters())
replay = []
for _ in range(4):
    action = actor(torch.randn(3))  # <-
    replay.append(action)  # <-
    opt.zero_grad()
    critic(torch.stack(replay)).pow(2).mean().backward()
    opt.step()
