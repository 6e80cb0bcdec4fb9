import torch
from torch import nn

torch.manual_seed(0)


class LoRA(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(6, 6).requires_grad_(False)
        self.a, self.b = nn.Linear(6, 2, bias=False), nn.Linear(2, 6, bias=False)
        nn.init.zeros_(self.b.weight)

    def forward(self, x):
        return self.base(x) + 2.0 * self.b(self.a(x))


net = nn.Sequential(LoRA(), nn.GELU(), LoRA())
opt = torch.optim.AdamW(net.parameters())
net(torch.randn(3, 5, 6)).pow(2).mean().backward()
opt.step()
