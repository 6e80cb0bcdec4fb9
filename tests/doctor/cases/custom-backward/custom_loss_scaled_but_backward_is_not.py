import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Huber(torch.autograd.Function):
    @staticmethod
    def forward(ctx, error):
        ctx.slope = error.clamp(-1, 1)
        return F.huber_loss(error, torch.zeros_like(error), reduction="sum")

    @staticmethod
    def backward(ctx, grad):  # <-
        return ctx.slope  # <-


net = nn.Linear(4, 1)
opt = torch.optim.SGD(net.parameters(), lr=0.1)
for _ in range(3):
    opt.zero_grad()
    (0.01 * Huber.apply(net(torch.randn(5, 4)))).backward()
    opt.step()
