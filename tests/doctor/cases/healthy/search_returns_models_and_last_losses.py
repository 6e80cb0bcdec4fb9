import torch
from torch import nn

torch.manual_seed(0)


def fit(rate):
    net = nn.Linear(4, 1)
    opt = torch.optim.SGD(net.parameters(), lr=rate)
    for _ in range(3):
        net.output = net(torch.randn(5, 4))
        opt.zero_grad()
        net.output.pow(2).mean().backward()
        opt.step()
    return net


models = [fit(0.1)]
for rate in (0.01, 0.001, 0.2):
    models.append(fit(rate))
