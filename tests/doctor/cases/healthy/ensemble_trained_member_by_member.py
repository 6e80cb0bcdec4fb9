import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
members = [nn.Linear(4, 1) for _ in range(4)]
opts = [torch.optim.Adam(member.parameters()) for member in members]
for _ in range(3):
    x = torch.randn(6, 4)
    outputs, losses = [member(x) for member in members], []
    for out, opt in zip(outputs, opts, strict=True):
        loss = (out - 1).pow(2).mean() + F.mse_loss(out, torch.stack(outputs).mean(0).detach())
        opt.zero_grad()
        loss.backward()
        opt.step()
        losses.append(loss.item())
