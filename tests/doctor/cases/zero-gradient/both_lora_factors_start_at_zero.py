import torch
from torch import nn

torch.manual_seed(0)


class LoRA(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(4, 4).requires_grad_(False)
        self.a = nn.Parameter(torch.zeros(2, 4))  # <-
        self.b = nn.Parameter(torch.zeros(4, 2))  # <-

    def forward(self, x):
        return self.base(x) + x @ self.a.T @ self.b.T  # <-


net = LoRA()
opt = torch.optim.Adam(p for p in net.parameters() if p.requires_grad)
for _ in range(3):
    opt.zero_grad()
    net(torch.randn(5, 4)).pow(2).mean().backward()
    opt.step()
