import torch
from torch import nn

torch.manual_seed(0)


class Affine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x * w

    @staticmethod
    def backward(ctx, grad):  # <-
        x, w = ctx.saved_tensors
        return grad * w, x.sum(0)  # <-


fc, w = nn.Linear(4, 4), nn.Parameter(torch.ones(4))
opt = torch.optim.SGD([*fc.parameters(), w], lr=0.1)
for _ in range(3):
    opt.zero_grad()
    Affine.apply(fc(torch.randn(5, 4)), w).pow(2).mean().backward()
    opt.step()
