import torch
from torch import nn

torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Linear(4, 8)
        self.heads = {}  # <-
        for task in "ab":
            self.heads[task] = nn.Linear(8, 1)  # <-

    def forward(self, x, task):
        return self.heads[task](self.trunk(x))


def main():
    net = Net()
    opt = torch.optim.Adam(net.parameters())
    for task in "abab":
        opt.zero_grad()
        net(torch.randn(5, 4), task).pow(2).mean().backward()
        opt.step()


main()
