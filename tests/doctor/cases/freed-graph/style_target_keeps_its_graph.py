import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
features = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Tanh())


def gram(x):
    f = features(x).flatten(2)[0]
    return f @ f.T


want = gram(torch.rand(1, 1, 6, 6))  # <-
image = torch.rand(1, 1, 6, 6, requires_grad=True)
opt = torch.optim.Adam([image])
for _ in range(3):
    opt.zero_grad()
    F.mse_loss(gram(image), want).backward()
    opt.step()
