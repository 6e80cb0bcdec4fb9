import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


def compress(v):
    high = 2 * v.clamp(min=1) ** 0.5 - 1
    return torch.where(v > 1, high, v)


first, second = nn.Linear(5, 12), nn.Linear(12, 1)
opt = torch.optim.SGD([*first.parameters(), *second.parameters()], lr=0.01)
x, y = 3 * torch.randn(20, 5), torch.randn(20, 1)

for step in range(3):
    opt.zero_grad()
    loss = F.mse_loss(second(compress(first(x))), y)
    loss.backward()
    opt.step()
    print(step, loss.item())
