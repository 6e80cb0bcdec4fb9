import torch
from torch import nn

torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.fc = nn.Conv1d(1, 2, 3), None

    def forward(self, x):
        h = self.conv(x).flatten(1)
        if self.fc is None:
            self.fc = nn.Linear(h.shape[1], 2)  # <-
        return self.fc(h)


net = Net()
opt = torch.optim.Adam(net.parameters())  # <-
for _ in range(3):
    opt.zero_grad()
    net(torch.randn(4, 1, 8)).pow(2).mean().backward()
    opt.step()
