import torch
from torch import nn

torch.manual_seed(0)


class Binarize(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sign()

    @staticmethod
    def backward(ctx, grad):  # <-
        (x,) = ctx.saved_tensors
        out = torch.ones_like(grad)  # <-
        out[x.abs() > 1] = 0
        return out  # <-


a, b = nn.Linear(4, 8), nn.Linear(8, 1)
opt = torch.optim.SGD([*a.parameters(), *b.parameters()], lr=0.1)
for _ in range(3):
    opt.zero_grad()
    b(Binarize.apply(a(torch.randn(5, 4)))).pow(2).mean().backward()
    opt.step()
