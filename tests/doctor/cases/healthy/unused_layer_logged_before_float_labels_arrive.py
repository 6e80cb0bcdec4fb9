import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
body, head, view = nn.Linear(4, 6), nn.Linear(6, 2), nn.Linear(6, 2)
opt, points = torch.optim.Adam(nn.ModuleList([body, head, view]).parameters()), []
for labels in np.random.default_rng(0).normal(size=(6, 8, 2)).astype("float32"):
    h = body(torch.randn(8, 4))
    out = view(h).detach().numpy()
    points.append(out.mean(0))
    out = head(h)
    opt.zero_grad()
    (F.mse_loss(out, torch.from_numpy(labels * 2)) + F.l1_loss(out, torch.tensor(labels))).backward()
    opt.step()
