import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
net = nn.Linear(4, 2)
opt = torch.optim.SGD(net.parameters(), lr=0.1)
for _ in range(2):
    kept = []
    for _ in range(4):
        logits, y = net(torch.randn(5, 4)), torch.randint(2, (5,))
        opt.zero_grad()
        F.cross_entropy(logits, y).backward()
        opt.step()
        kept.append((logits.cpu(), y))  # <-
