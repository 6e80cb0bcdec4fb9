import torch
from torch import nn

torch.manual_seed(0)
net, multiplier = nn.Linear(4, 2), torch.zeros((), requires_grad=True)
opt, dual = torch.optim.Adam(net.parameters()), torch.optim.SGD([multiplier], lr=0.1, maximize=True)
for _ in range(4):
    out = net(torch.randn(6, 4))
    task, violation = out.pow(2).mean(), out.abs().mean() - 0.1
    opt.zero_grad()
    (task + multiplier.detach() * violation).backward()
    opt.step()
    dual.zero_grad()
    (task.detach() + multiplier * violation.detach()).backward()
    dual.step()
