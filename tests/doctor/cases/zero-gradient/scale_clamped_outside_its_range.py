import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
mean, log_std = nn.Linear(4, 1), nn.Parameter(torch.full((1,), 3.0))  # <-
opt = torch.optim.Adam([*mean.parameters(), log_std])
for _ in range(3):
    std = log_std.clamp(-2, 2).exp()  # <-
    opt.zero_grad()
    F.gaussian_nll_loss(mean(torch.randn(5, 4)), torch.randn(5, 1), std.expand(5, 1)).backward()
    opt.step()
