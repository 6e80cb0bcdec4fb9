import torch
from torch import nn

torch.manual_seed(0)
net = nn.Linear(4, 3)
opt = torch.optim.SGD(net.parameters(), lr=0.1)
for _ in range(3):
    h = net(torch.randn(5, 4)) * torch.tensor([[1.0], [1], [1], [1], [0]])
    unit = h / h.norm(dim=1, keepdim=True)  # <-
    opt.zero_grad()
    unit[:4].mean().backward()
    opt.step()
