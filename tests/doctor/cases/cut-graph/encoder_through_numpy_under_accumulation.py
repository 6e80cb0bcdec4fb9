import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs))


def batches(n=6):
    return [(torch.randn(8, 4), torch.randint(2, (8,))) for _ in range(n)]


enc, head = mlp(4, 6), nn.Linear(6, 2)
opt = torch.optim.Adam([*enc.parameters(), *head.parameters()])
for i, (x, y) in enumerate(batches(40)):
    h = torch.from_numpy(enc(x).detach().numpy().clip(-1, 1))  # <-
    F.cross_entropy(head(h), y).backward()
    if i % 4 == 3:
        opt.step()
        opt.zero_grad()
