import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
scorer, head = nn.Linear(4, 1), nn.Linear(4, 1)
opt = torch.optim.Adam([*scorer.parameters(), *head.parameters()])
for _ in range(4):
    x = torch.randn(8, 4)
    best = np.argsort(scorer(x).detach().numpy()[:, 0])[-3:]  # <-
    opt.zero_grad()
    F.mse_loss(head(x[best]), torch.ones(3, 1)).backward()
    opt.step()
