import torch
from torch import nn

torch.manual_seed(0)
net = nn.Linear(4, 2)
opt = torch.optim.SGD(net.parameters(), lr=0.1)
log = {"loss": [], "size": []}
for _ in range(6):
    loss = net(torch.randn(5, 4)).pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    log["loss"].append(loss.item())
    log["size"].append(net.weight.norm())  # <-
