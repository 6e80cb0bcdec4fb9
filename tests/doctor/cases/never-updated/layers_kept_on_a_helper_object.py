import torch
from torch import nn

torch.manual_seed(0)


class Helper:
    def __init__(self):
        self.projection = nn.Linear(4, 4)  # <-


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.helper = Helper()  # <-
        self.head = nn.Linear(4, 1)

    def forward(self, x):
        return self.head(self.helper.projection(x))


net = Net()
opt = torch.optim.Adam(net.parameters())
for _ in range(3):
    opt.zero_grad()
    net(torch.randn(5, 4)).pow(2).mean().backward()
    opt.step()
