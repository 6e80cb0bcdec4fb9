import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs))


body, head, view = mlp(4, 6), nn.Linear(6, 2), nn.Linear(4, 6)
opt, points = torch.optim.Adam(nn.ModuleList([body, head, view]).parameters()), []
for x, y in [(torch.randn(8, 4), torch.randn(8, 2)) for _ in range(6)]:
    side = torch.FloatTensor(np.tanh(view(x).detach().numpy().astype(float)))  # <-
    opt.zero_grad()
    (F.mse_loss(head(body(x) + side), y)).backward()
    opt.step()
