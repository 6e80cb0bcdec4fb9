import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs))


def batches(n=6):
    return [(torch.randn(8, 4), torch.randint(2, (8,))) for _ in range(n)]


body, head, view = mlp(4, 6), nn.Linear(6, 2), nn.Linear(6, 2)
opt, log = torch.optim.Adam(nn.ModuleList([body, head, view]).parameters()), []
for x, y in batches():
    h = body(x)
    log.append(view(h).mean().item())
    opt.zero_grad()
    (0.5 * F.cross_entropy(head(h), y)).backward()
    opt.step()
