import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
net = nn.Linear(4, 3)
opt = torch.optim.SGD(net.parameters(), lr=0.1)
weights = torch.rand(5, 1)
for _ in range(3):
    each = F.cross_entropy(net(torch.randn(5, 4)), torch.randint(3, (5,)), reduction="none")
    loss = (each * weights).mean()  # <-
    opt.zero_grad()
    loss.backward()
    opt.step()
