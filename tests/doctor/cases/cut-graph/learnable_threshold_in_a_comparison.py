import torch
from torch import nn

torch.manual_seed(0)


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(5, 5)
        self.threshold = nn.Parameter(torch.zeros(5))

    def forward(self, x):
        h = self.fc(x)
        return h * (h > self.threshold).float()  # <-


net = Gate()
opt = torch.optim.Adam(net.parameters())
for _ in range(3):
    opt.zero_grad()
    net(torch.randn(9, 5)).pow(2).mean().backward()
    opt.step()
