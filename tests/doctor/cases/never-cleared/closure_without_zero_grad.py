import torch
from torch import nn

torch.manual_seed(0)
net = nn.Linear(4, 1)
opt = torch.optim.LBFGS(net.parameters(), max_iter=3)
x = torch.randn(5, 4)


def closure():
    loss = net(x).pow(2).mean()
    loss.backward()  # <-
    return loss


opt.step(closure)  # <-
