import torch
from torch import nn

torch.manual_seed(0)


class Tracker(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.trace = nn.Linear(4, 2), ()

    def forward(self, x):
        out = self.fc(x)
        self.trace = (*self.trace, out)  # <-
        return out


net = Tracker()
opt = torch.optim.SGD(net.parameters(), lr=0.1)
for _ in range(6):
    opt.zero_grad()
    net(torch.randn(5, 4)).pow(2).mean().backward()
    opt.step()
