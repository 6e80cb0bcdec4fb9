import torch
from torch import nn

torch.manual_seed(0)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.save_for_backward(x)
        ctx.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):  # <-
        (x,) = ctx.saved_tensors
        return (-ctx.strength * x).to(grad.dtype).view(grad.shape), None  # <-


reverse = Reverse.apply
f, d = nn.Linear(4, 4), nn.Linear(4, 1)
opt = torch.optim.SGD([*f.parameters(), *d.parameters()], lr=0.1)
for _ in range(3):
    opt.zero_grad()
    d(reverse(f(torch.randn(5, 4)), 0.5)).pow(2).mean().backward()
    opt.step()
