import copy

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
base = nn.Sequential(nn.Linear(7, 14), nn.ReLU(), nn.Linear(14, 1))
features, price = torch.randn(40, 7), torch.randn(40, 1)


def train_step(net):
    opt.zero_grad()
    loss = F.smooth_l1_loss(net(features), price)
    loss.backward()
    opt.step()
    return loss.item()


candidate = copy.deepcopy(base)
opt = torch.optim.SGD(candidate.parameters(), lr=0.05)
for epoch in range(4):
    print(epoch, train_step(candidate))
