import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs))


def batches(n=6):
    return [(torch.randn(8, 4), torch.randint(2, (8,))) for _ in range(n)]


model = mlp(4, 2)
opt, log = torch.optim.Adam(model.parameters()), []
for step, (x, y) in enumerate(batches()):
    out = model(x)
    log.append(out.std().item())
    loss = F.cross_entropy(out, y) + 0.5 / (step + 1)
    opt.zero_grad()
    loss.backward()
    opt.step()
