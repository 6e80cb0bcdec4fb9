import torch
from torch import nn

torch.manual_seed(0)
net = nn.Linear(4, 1)
opt = torch.optim.SGD(net.parameters(), lr=0.1)
scaler = torch.amp.GradScaler("cpu")
for i in range(8):
    scaler.scale(net(torch.randn(5, 4)).pow(2).mean() / 2).backward()  # <-
    if i % 2:
        scaler.step(opt)  # <-
        scaler.update()
