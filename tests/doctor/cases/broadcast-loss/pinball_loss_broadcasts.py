import torch
from torch import nn

torch.manual_seed(0)
net = nn.Linear(4, 1)
opt = torch.optim.SGD(net.parameters(), lr=0.1)
for _ in range(3):
    error = torch.rand(5) - net(torch.randn(5, 4))  # <-
    opt.zero_grad()
    torch.max(0.9 * error, -0.1 * error).mean().backward()
    opt.step()
