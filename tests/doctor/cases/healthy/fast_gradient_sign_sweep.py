import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
net = nn.Linear(4, 2)
x, y = torch.randn(5, 4), torch.randint(2, (5,))
x.requires_grad = True
for eps in (0.0, 0.1, 0.2, 0.3):
    net.zero_grad()
    x.grad = None
    F.cross_entropy(net(x), y).backward()
    targeted = (x - eps * x.grad.data.sign()).clamp(-3, 3)
    print((net(targeted).argmax(1) == y).sum().item())
