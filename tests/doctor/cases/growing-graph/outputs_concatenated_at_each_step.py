import torch
from torch import nn

torch.manual_seed(0)
net, seen = nn.Linear(4, 2), torch.empty(0, 2)
opt = torch.optim.SGD(net.parameters(), lr=0.1)
for _ in range(5):
    out = net(torch.randn(5, 4))
    opt.zero_grad()
    out.pow(2).mean().backward()
    opt.step()
    seen = torch.cat([seen, out])  # <-
