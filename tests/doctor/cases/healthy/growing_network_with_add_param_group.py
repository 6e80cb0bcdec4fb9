import torch
from torch import nn

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(4, 4))
opt = torch.optim.Adam(net.parameters())
for step in range(6):
    if step in (2, 4):
        net.append(nn.Linear(4, 4))
        opt.add_param_group({"params": net[-1].parameters(), "lr": 1e-4})
    opt.zero_grad()
    net(torch.randn(5, 4)).pow(2).mean().backward()
    opt.step()
