import torch
from torch import nn

torch.manual_seed(0)


class Factors(nn.Module):
    def __init__(self):
        super().__init__()
        self.cores = [nn.Parameter(torch.randn(4, 4)) for _ in range(2)]  # <-
        self.bias = nn.Parameter(torch.zeros(4))

    def forward(self, x):
        return x @ self.cores[0] @ self.cores[1] + self.bias


net = nn.Sequential(nn.Linear(4, 4), Factors())
opt = torch.optim.Adam(net.parameters())
for _ in range(3):
    net.zero_grad()
    net(torch.randn(5, 4)).pow(2).mean().backward()
    opt.step()
