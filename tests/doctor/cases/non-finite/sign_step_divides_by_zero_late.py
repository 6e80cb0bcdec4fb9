import torch
from torch import nn

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
opt = torch.optim.Adam(net.parameters(), betas=(0.0, 0.0), eps=0)  # <-
for step in range(12):
    x = torch.randn(8, 4)
    if step == 6:
        x[:, 0] = 0
    opt.zero_grad()
    net(x).square().mean().backward()
    opt.step()  # <-

# cure: "eps=0"
#    to: "eps=1e-8"
