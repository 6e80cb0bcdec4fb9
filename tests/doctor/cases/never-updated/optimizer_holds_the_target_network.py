import copy

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
online = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
target = copy.deepcopy(online)
opt = torch.optim.Adam(target.parameters())  # <-
for t in range(8):
    s, s2, a, r = torch.randn(8, 4), torch.randn(8, 4), torch.randint(2, (8, 1)), torch.randn(8, 1)
    with torch.no_grad():
        y = r + 0.9 * target(s2).max(1, keepdim=True)[0]
    opt.zero_grad()
    F.smooth_l1_loss(online(s).gather(1, a), y).backward()
    opt.step()
    if t % 4 == 3:
        target.load_state_dict(online.state_dict())
