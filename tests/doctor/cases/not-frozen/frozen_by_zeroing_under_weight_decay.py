import torch
from torch import nn

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(5, 8), nn.ReLU(), nn.Linear(8, 3))
opt = torch.optim.AdamW(net.parameters(), lr=0.01, weight_decay=0.1)  # <-
for _ in range(4):
    opt.zero_grad()
    net(torch.randn(4, 5)).pow(2).mean().backward()
    for p in net[0].parameters():
        p.grad.zero_()  # <-
    opt.step()  # <-
