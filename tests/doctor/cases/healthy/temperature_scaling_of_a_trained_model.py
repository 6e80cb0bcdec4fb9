import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))


class Calibrated(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model, self.temperature = model, nn.Parameter(torch.ones(1))

    def forward(self, x):
        return self.model(x) / self.temperature


calibrated = Calibrated(net)
opt = torch.optim.Adam([calibrated.temperature])
for _ in range(4):
    opt.zero_grad()
    F.cross_entropy(calibrated(torch.randn(6, 4)), torch.randint(3, (6,))).backward()
    opt.step()
