import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(1, 2, 3)

    def forward(self, x):
        h = self.conv(x).flatten(1)
        return nn.Linear(h.shape[1], 2)(h)  # <-


net = Net()
opt = torch.optim.Adam(net.parameters())
for _ in range(3):
    opt.zero_grad()
    F.cross_entropy(net(torch.randn(4, 1, 8)), torch.randint(2, (4,))).backward()
    opt.step()
