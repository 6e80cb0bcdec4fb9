"""The layer that was meant to be frozen keeps training."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
features = nn.Sequential(nn.Linear(9, 16), nn.ReLU())
classifier = nn.Linear(16, 3)
model = nn.Sequential(features, classifier)
classifier.requires_grad = False  # <-
opt = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.01)
x, y = torch.randn(24, 9), torch.randint(3, (24,))

for step in range(4):
    opt.zero_grad()
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    opt.step()
    print(step, loss.item())
