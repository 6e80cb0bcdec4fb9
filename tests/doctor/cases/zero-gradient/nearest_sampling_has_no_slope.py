import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
flow, image = nn.Parameter(torch.zeros(1, 4, 4, 2)), torch.randn(1, 1, 4, 4)
opt = torch.optim.Adam([flow])
for _ in range(3):
    warped = F.grid_sample(image, flow, mode="nearest", align_corners=False)  # <-
    opt.zero_grad()
    F.mse_loss(warped, image).backward()
    opt.step()
