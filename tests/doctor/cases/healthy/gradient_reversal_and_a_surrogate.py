import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return grad.neg() * ctx.strength, None


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return (x > 0).float()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        out = grad.clone()
        out[x.abs() > 1] = 0
        return out


f, c, d = nn.Linear(4, 8), nn.Linear(8, 2), nn.Linear(8, 2)
opt = torch.optim.Adam(nn.ModuleList([f, c, d]).parameters())
for step in range(4):
    h, y = Spike.apply(f(torch.randn(6, 4))), torch.randint(2, (6,))
    opt.zero_grad()
    (F.cross_entropy(c(h), y) + F.cross_entropy(d(Reverse.apply(h, step / 4)), y)).backward()
    opt.step()
