import copy

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.online = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
        self.slow = copy.deepcopy(self.online)


agent = Agent()
opt = torch.optim.Adam(agent.parameters())
for _ in range(5):
    s, r = torch.randn(9, 4), torch.randn(9)
    y = r + 0.9 * agent.slow(s).max(1).values.detach()
    opt.zero_grad()
    F.mse_loss(agent.online(s)[:, 0], y).backward()
    opt.step()
