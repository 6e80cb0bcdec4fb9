import copy

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
server = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
for _ in range(3):
    states = []
    for _ in range(3):
        local = copy.deepcopy(server)
        opt = torch.optim.SGD(local.parameters(), lr=0.1)
        for _ in range(2):
            opt.zero_grad()
            drift = sum((a - b).pow(2).sum() for a, b in zip(local.parameters(), server.parameters(), strict=True))
            (F.cross_entropy(local(torch.randn(6, 4)), torch.randint(2, (6,))) + 0.01 * drift).backward()
            opt.step()
        states.append(local.state_dict())
    server.load_state_dict({key: torch.stack([state[key] for state in states]).mean(0) for key in states[0]})
