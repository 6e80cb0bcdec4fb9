import torch
from torch import nn

torch.manual_seed(0)
net = nn.Linear(4, 3)
opt = torch.optim.Adam(net.parameters())
for _ in range(3):
    out = net(torch.randn(3, 4))
    loss = (out - out).abs().mean()  # <-
    opt.zero_grad()
    loss.backward()
    opt.step()
