import torch
from torch import nn

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(4, 8), nn.ReLU()).eval()
features = []
for _ in range(8):
    out = net(torch.randn(5, 4))
    features.append(out)  # <-
