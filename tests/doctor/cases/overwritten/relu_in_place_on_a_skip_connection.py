import torch
from torch import nn

torch.manual_seed(0)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.act = nn.Linear(4, 4), nn.ReLU(inplace=True)  # <-

    def forward(self, x):
        y = self.fc(x)
        return y + self.act(x)  # <-


nn.Sequential(nn.Linear(4, 4), Block())(torch.randn(3, 4)).sum().backward()
