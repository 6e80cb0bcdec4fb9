import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
net = nn.Linear(4, 3)
opt = torch.optim.Adam(net.parameters())
for _ in range(3):
    _, predicted = torch.max(net(torch.randn(5, 4)), 1)  # <-
    loss = F.mse_loss(predicted.float(), torch.ones(5))
    loss.requires_grad = True
    opt.zero_grad()
    loss.backward()
    opt.step()
