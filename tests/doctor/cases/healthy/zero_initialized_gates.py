import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.f, self.gate = nn.Linear(4, 4), nn.Linear(4, 4)
        nn.init.zeros_(self.gate.weight)
        nn.init.zeros_(self.gate.bias)

    def forward(self, x):
        return x + self.gate(x) * self.f(x)


net = nn.Sequential(Block(), Block(), nn.Linear(4, 4))
nn.init.zeros_(net[2].weight)
opt = torch.optim.Adam(net.parameters())
for _ in range(2):
    opt.zero_grad()
    F.mse_loss(net(torch.randn(6, 4)), torch.randn(6, 4)).backward()
    opt.step()
