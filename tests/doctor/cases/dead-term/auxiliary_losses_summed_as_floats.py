import torch
from torch import nn

torch.manual_seed(0)
net = nn.Linear(4, 3)
opt = torch.optim.Adam(net.parameters())
for _ in range(4):
    out, extra = net(torch.randn(5, 4)), 0.0
    for column in (1, 2):
        extra += float(out[:, column].abs().mean())  # <-
    loss = out[:, 0].pow(2).mean()
    loss += extra
    opt.zero_grad()
    loss.backward()
    opt.step()
