import torch
from torch import nn

torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.position = torch.zeros(5, 4, requires_grad=True)  # <-
        self.fc = nn.Linear(4, 1)

    def forward(self, x):
        return self.fc(x + self.position)


net = Net()
opt = torch.optim.Adam(net.parameters())
for _ in range(3):
    opt.zero_grad()
    net(torch.randn(5, 4)).pow(2).mean().backward()
    opt.step()
