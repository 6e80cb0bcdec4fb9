"""Retain_graph on the last backward plus a running total keeps every step's activations."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
body = nn.Sequential(nn.Linear(20, 128), nn.Tanh())
rebuild, topic = nn.Linear(128, 20), nn.Linear(128, 4)
opt = torch.optim.Adam(nn.ModuleList([body, rebuild, topic]).parameters())
running = 0.0

for _step in range(6):
    x, y = torch.randn(256, 20), torch.randint(4, (256,))
    h = body(x)
    loss_a = F.mse_loss(rebuild(h), x)
    loss_b = F.cross_entropy(topic(h), y)
    opt.zero_grad()
    loss_a.backward(retain_graph=True)
    loss_b.backward(retain_graph=True)  # <-
    opt.step()
    running += loss_a + loss_b  # <-

print("mean loss", running / 6)
