import torch
from torch import nn

torch.manual_seed(0)
net = nn.Linear(4, 2)
opt = torch.optim.SGD(net.parameters(), lr=0.1)


def loss_of(weights, x):
    return torch.func.functional_call(net, weights, x).pow(2).sum()


for _ in range(3):
    weights = {name: p.detach() for name, p in net.named_parameters()}
    grads = torch.func.vmap(torch.func.grad(loss_of), (None, 0))(weights, torch.randn(6, 4))
    for name, p in net.named_parameters():
        p.grad = grads[name].clamp(-1, 1).mean(0)
    opt.step()
