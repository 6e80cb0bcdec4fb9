import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class LoRA(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(4, 4).requires_grad_(False)
        self.a, self.b = nn.Parameter(torch.randn(2, 4)), nn.Parameter(torch.zeros(4, 2))

    def forward(self, x):
        return F.linear(x, self.base.weight + (self.b @ self.a).data)  # <-


net = nn.Sequential(LoRA(), nn.Linear(4, 1))
opt = torch.optim.Adam(p for p in net.parameters() if p.requires_grad)
for _ in range(3):
    opt.zero_grad()
    net(torch.randn(5, 4)).pow(2).mean().backward()
    opt.step()
