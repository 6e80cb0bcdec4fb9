import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
net = nn.Linear(4, 4)
opt = torch.optim.Adam(net.parameters())
for _ in range(3):
    x = torch.randn(5, 4)
    x = net(x)
    loss = F.mse_loss(x, x)  # <-
    opt.zero_grad()
    loss.backward()
    opt.step()
