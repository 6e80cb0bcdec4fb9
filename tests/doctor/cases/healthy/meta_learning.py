import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1))
opt = torch.optim.Adam(net.parameters())
for _ in range(4):
    losses = []
    for _ in range(4):
        x, fast = torch.randn(6, 1), dict(net.named_parameters())
        for _ in range(3):
            inner = F.mse_loss(torch.func.functional_call(net, fast, x), x.sin())
            grads = torch.autograd.grad(inner, list(fast.values()))
            fast = {name: w - 0.1 * g for (name, w), g in zip(fast.items(), grads, strict=True)}
        losses.append(F.mse_loss(torch.func.functional_call(net, fast, x), x.sin()))
    opt.zero_grad()
    torch.stack(losses).mean().backward()
    opt.step()
