import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs))


body, head, view = nn.Sequential(mlp(4, 6), nn.BatchNorm1d(6)), nn.Linear(6, 2), nn.Linear(4, 2)
opt, log = torch.optim.Adam(nn.ModuleList([body, head, view]).parameters()), []
for _ in range(3):
    for x, y in DataLoader(TensorDataset(torch.randn(24, 4), torch.randn(24, 2)), 8):
        log.append(view(x).detach().numpy().mean())
        h = body(x + 0.1 * torch.randn_like(x))
        opt.zero_grad()
        F.mse_loss(head(h + torch.zeros(6)), y).backward()
        opt.step()
