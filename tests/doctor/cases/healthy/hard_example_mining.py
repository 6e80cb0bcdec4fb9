import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
net = nn.Linear(4, 3)
opt = torch.optim.Adam(net.parameters())
for _ in range(4):
    x, y = torch.randn(8, 4), torch.randint(3, (8,))
    each = F.cross_entropy(net(x), y, reduction="none")
    hardest = np.argsort(-each.detach().numpy())[:4].copy()
    focal = (1 - (-each.detach()).exp()) ** 2
    opt.zero_grad()
    (each[hardest].mean() + (focal * each).mean()).backward()
    opt.step()
