import torch
from torch import nn

torch.manual_seed(0)


class Momentum:
    def __init__(self, params):
        self.params = list(params)
        self.speed = [torch.zeros_like(p) for p in self.params]

    def step(self):
        for p, v in zip(self.params, self.speed, strict=True):
            v.mul_(0.9).add_(p.grad.data)
            p.data.add_(v, alpha=-0.1)

    def zero_grad(self):
        for p in self.params:
            if p.grad is not None:
                p.grad.detach_()
                p.grad.data.zero_()


net = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
opt = Momentum(net.parameters())
for _ in range(4):
    opt.zero_grad()
    net(torch.randn(6, 4)).pow(2).mean().backward()
    opt.step()
