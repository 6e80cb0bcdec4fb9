import numpy as np
import torch
from torch import nn

torch.manual_seed(0)


class Smooth(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return torch.from_numpy(np.tanh(x.detach().numpy()))

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        return torch.tensor(grad.numpy() * (1 - ctx.saved_tensors[0].detach().numpy() ** 2))


class Scatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x[:, :2].clone()

    @staticmethod
    def backward(ctx, grad):
        full = grad.new_zeros(len(grad), 4)
        full[:, :2].copy_(grad)
        return full


class Sign(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, *grads):
        return torch.where(grads[0] > 0, 1.0, -1.0)


net = nn.Linear(4, 4)
opt = torch.optim.Adam(net.parameters())
for _ in range(3):
    opt.zero_grad()
    Sign.apply(Scatter.apply(Smooth.apply(net(torch.randn(3, 4))))).pow(2).mean().backward()
    opt.step()
