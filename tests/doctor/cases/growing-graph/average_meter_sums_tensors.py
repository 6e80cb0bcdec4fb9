import torch
from torch import nn

torch.manual_seed(0)


class AverageMeter:
    def __init__(self):
        self.sum, self.count = 0, 0

    def update(self, value, n):
        self.sum += value * n  # <-
        self.count += n


net, meter = nn.Linear(4, 2), AverageMeter()
opt = torch.optim.SGD(net.parameters(), lr=0.1)
for _ in range(4):
    loss = net(torch.randn(5, 4)).pow(2).mean()
    meter.update(loss, 5)  # <-
    opt.zero_grad()
    loss.backward()
    opt.step()
