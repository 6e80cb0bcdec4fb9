import torch
from torch import nn

torch.manual_seed(0)


def smoother():
    value = 0.0

    def update(new):
        nonlocal value
        value = 0.9 * value + 0.1 * new  # <-

    return update


net, smooth = nn.Linear(4, 2), smoother()
opt = torch.optim.SGD(net.parameters(), lr=0.1)
for _ in range(5):
    loss = net(torch.randn(5, 4)).pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    smooth(loss)  # <-
