import torch
from torch import nn

torch.manual_seed(0)


def epoch(net, opt):
    total = 0.0
    for _ in range(3):
        loss = net(torch.randn(5, 4)).pow(2).mean()
        opt.zero_grad()
        loss.backward()
        opt.step()
        total += loss * 5  # <-
    return total.item()


net = nn.Linear(4, 2)
epoch(net, torch.optim.SGD(net.parameters(), lr=0.1))
