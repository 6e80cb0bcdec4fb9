import copy

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
policy = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9))
initial = copy.deepcopy(policy)
opt = torch.optim.Adam(policy.parameters())


def score(model, t):
    return model(t[:, :-1]).log_softmax(-1).gather(2, t[:, 1:, None]).sum((1, 2))


for _ in range(4):
    good, bad = torch.randint(9, (2, 3, 5))
    with torch.no_grad():
        margin = score(initial, good) - score(initial, bad)
    loss = -F.logsigmoid(0.1 * (score(policy, good) - score(policy, bad) - margin)).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
