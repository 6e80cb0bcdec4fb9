import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Residual(nn.Module):
    def __init__(self, ch):
        super().__init__()
        self.conv = nn.Conv2d(ch, ch, 3, padding=1)
        self.bn = nn.BatchNorm2d(ch)

    def forward(self, x):
        out = F.relu(self.bn(self.conv(x)))
        return out + x


net = nn.Sequential(nn.Conv2d(1, 4, 3), Residual(4), nn.Flatten(), nn.Linear(4 * 36, 5))
opt = torch.optim.SGD(net.parameters(), lr=0.01)
imgs, y = torch.randn(6, 1, 8, 8), torch.randint(5, (6,))
for step in range(3):
    opt.zero_grad()
    loss = F.cross_entropy(net(imgs), y)
    loss.backward()
    opt.step()
    print(step, loss.item())
