import torch
from torch import nn

torch.manual_seed(0)


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4).double()
        self.gain = nn.Parameter(torch.ones(4)).double()  # <-

    def forward(self, x):
        return self.fc(x) * self.gain


net = Scale()
opt = torch.optim.Adam(net.parameters())
for _ in range(3):
    opt.zero_grad()
    net(torch.randn(5, 4).double()).pow(2).mean().backward()
    opt.step()
