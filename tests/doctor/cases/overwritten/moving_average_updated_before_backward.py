import torch
from torch import nn

torch.manual_seed(0)
online, slow = nn.Linear(4, 4), nn.Linear(4, 4)
loss = slow(online(torch.randn(3, 4))).pow(2).mean()
with torch.no_grad():
    torch._foreach_mul_(list(slow.parameters()), 0.99)  # <-
loss.backward()
