import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs))


def batches(n=6):
    return [(torch.randn(8, 4), torch.randint(2, (8,))) for _ in range(n)]


body, head, view = mlp(4, 6), nn.Linear(6, 2), nn.Linear(6, 2)
opt, points = torch.optim.Adam(nn.ModuleList([body, head, view]).parameters()), []
for x, y in batches():
    h = body(x)
    points.append(view(h).detach().numpy())
    opt.zero_grad()
    F.cross_entropy(head(h), torch.from_numpy(y.numpy())).backward()
    opt.step()
