import torch
from torch import nn

torch.manual_seed(0)
net, monitor = nn.Linear(4, 4), nn.Linear(4, 1)
opt = torch.optim.Adam([*net.parameters(), *monitor.parameters()])
for _ in range(3):
    h = net(torch.randn(5, 4))
    loss = h.pow(2).mean()
    log = {"loss": loss.item(), "monitor": monitor(h).mean().item()}
    opt.zero_grad()
    loss.backward()
    opt.step()
