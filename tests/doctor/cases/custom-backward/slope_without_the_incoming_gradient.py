"""The custom backward returns the local slope without the incoming gradient."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class SoftSign(torch.autograd.Function):  # <-
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x / (1 + x.abs())

    @staticmethod
    def backward(ctx, grad_output):  # <-
        (x,) = ctx.saved_tensors
        return 1 / (1 + x.abs()) ** 2  # <-


fc1, fc2 = nn.Linear(4, 10), nn.Linear(10, 1)
opt = torch.optim.Adam([*fc1.parameters(), *fc2.parameters()], lr=0.01)
x, y = torch.randn(32, 4), torch.randn(32, 1)
for step in range(5):
    opt.zero_grad()
    hidden = SoftSign.apply(fc1(x))  # <-
    loss = F.mse_loss(fc2(hidden), y)
    loss.backward()
    opt.step()
    print(step, loss.item())
