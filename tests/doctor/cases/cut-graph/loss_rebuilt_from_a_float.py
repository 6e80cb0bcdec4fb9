import torch
from torch import nn

torch.manual_seed(0)
net = nn.Linear(5, 1)
opt = torch.optim.SGD(net.parameters(), lr=0.1)
x, y = torch.randn(8, 5), torch.randn(8, 1)
for _ in range(3):
    total = 0.0
    for row, target in zip(x, y, strict=True):
        total += ((net(row) - target) ** 2).item()  # <-
    loss = torch.tensor(total / 8, requires_grad=True)  # <-
    opt.zero_grad()
    loss.backward()
    opt.step()
