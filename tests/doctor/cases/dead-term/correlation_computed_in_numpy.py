import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Criterion(nn.Module):
    def forward(self, pred, y):
        r = np.corrcoef(pred.detach().cpu().numpy().ravel(), y.numpy().ravel(), dtype=np.float32)[0, 1]  # <-
        return F.mse_loss(pred, y) + 0.5 * (1 - r)  # <-


net, crit = nn.Linear(4, 1), Criterion()
opt = torch.optim.Adam(net.parameters())
for _ in range(5):
    x = torch.randn(16, 4)
    opt.zero_grad()
    crit(net(x), x[:, :1]).backward()
    opt.step()
