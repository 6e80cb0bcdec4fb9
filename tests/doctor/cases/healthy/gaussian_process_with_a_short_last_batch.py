import math

import torch
from torch import nn

torch.manual_seed(0)
log_scale, noise = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(()))
opt = torch.optim.Adam([log_scale, noise], lr=0.1)
for n in (8, 8, 8, 5):
    x = torch.linspace(0, 1, n)
    kernel = (-((x[:, None] - x) ** 2) / log_scale.exp()).exp() + noise.exp() * torch.eye(n)
    print(log_scale.exp().item())
    root = torch.linalg.cholesky(kernel)
    loss = (
        0.5 * (x @ torch.cholesky_solve(x[:, None], root)).sum()
        + root.diagonal().log().sum()
        + 0.5 * n * math.log(2 * math.pi)
    )
    opt.zero_grad()
    loss.backward()
    opt.step()
