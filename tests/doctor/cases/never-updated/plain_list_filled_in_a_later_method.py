import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.rest = nn.Linear(3, 3), None

    def grow(self):
        self.rest = [nn.Linear(3, 1)]  # <-

    def forward(self, x):
        return self.rest[0](self.first(x).tanh())


torch.manual_seed(0)
net = Net()
net.grow()
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
for _ in range(3):
    optimizer.zero_grad()
    net(torch.randn(4, 3)).square().mean().backward()
    optimizer.step()
