import torch
from torch import nn

torch.manual_seed(0)
net = nn.Linear(4, 1)
opt = torch.optim.SGD(net.parameters(), lr=0.1)


def relative(prediction, truth):
    return ((prediction - truth) / truth).abs().mean()  # <-


for _ in range(3):
    opt.zero_grad()
    relative(net(torch.randn(5, 4)), torch.rand(5) + 1).backward()
    opt.step()
