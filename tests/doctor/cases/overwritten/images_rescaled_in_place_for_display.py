import torch
from torch import nn

torch.manual_seed(0)
G, D = nn.Sequential(nn.Linear(3, 3), nn.Tanh()), nn.Linear(3, 1)
fake = G(torch.randn(4, 3))
loss = D(fake).mean()
shown = fake.detach()
shown.add_(1).div_(2)  # <-
loss.backward()
