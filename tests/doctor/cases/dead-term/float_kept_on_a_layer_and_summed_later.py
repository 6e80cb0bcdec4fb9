import torch
from torch import nn

torch.manual_seed(0)


class Noisy(nn.Linear):
    def forward(self, x):
        self.cost = (
            self.weight.square()  # <-
            .log1p()
            .sum()
            .item()  # <-
        )
        return super().forward(x)


class Net(nn.Sequential):
    def penalty(self):
        return sum(layer.cost for layer in self)


net = Net(Noisy(4, 6), Noisy(6, 2))
opt = torch.optim.Adam(net.parameters())
for _ in range(4):
    loss = net(torch.randn(8, 4)).square().mean()
    loss += 0.1 * net.penalty()
    opt.zero_grad()
    loss.backward()
    opt.step()
