import torch
from torch import nn

torch.manual_seed(0)
net = nn.Linear(4, 2)
opt = torch.optim.Adam(net.parameters())
baseline = torch.zeros(())
for _ in range(4):
    out = net(torch.randn(6, 4))
    a, b = out[:, 0].pow(2).mean(), out[:, 1].abs().mean()
    baseline = 0.9 * baseline + 0.1 * a.detach()
    opt.zero_grad()
    (a / a.detach() + b / b.item() + (a - baseline)).backward()
    opt.step()
