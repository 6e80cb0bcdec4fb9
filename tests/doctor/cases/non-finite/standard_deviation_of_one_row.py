import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
net = nn.Linear(4, 3)
opt = torch.optim.SGD(net.parameters(), lr=0.1)
for batch in torch.randn(9, 4).split(4):
    z = net(batch)
    spread = z.std(0)  # <-
    opt.zero_grad()
    (z.pow(2).mean() + F.relu(1 - spread).mean()).backward()
    opt.step()
