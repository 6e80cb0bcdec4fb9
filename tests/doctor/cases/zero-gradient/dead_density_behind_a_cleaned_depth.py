import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
field = nn.Linear(3, 1)
opt = torch.optim.Adam(field.parameters())
for _ in range(4):
    density = (field(torch.rand(8, 5, 3)).squeeze(2) - 5).relu()  # <-
    depth = (density * torch.linspace(0, 1, 5)).sum(1) / density.sum(1)
    loss = F.mse_loss(density.sum(1), torch.ones(8)) + (depth - 0.5).abs().nan_to_num().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
