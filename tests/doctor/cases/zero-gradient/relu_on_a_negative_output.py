import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(4, 8), nn.Sigmoid(), nn.Linear(8, 1))
nn.init.constant_(net[2].bias, -5.0)  # <-
opt = torch.optim.Adam(net.parameters())
for _ in range(3):
    price = F.relu(net(torch.randn(5, 4)))  # <-
    opt.zero_grad()
    F.mse_loss(price, torch.rand(5, 1)).backward()
    opt.step()
