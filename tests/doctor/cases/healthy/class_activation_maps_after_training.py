import torch
from torch import nn

torch.manual_seed(0)
net = nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU(), nn.Flatten(), nn.Linear(18, 2))
opt = torch.optim.Adam(net.parameters())
for _ in range(3):
    opt.zero_grad()
    net(torch.randn(2, 1, 5, 5)).pow(2).mean().backward()
    opt.step()
store, maps = {}, []
net[0].register_forward_hook(lambda m, i, o: store.update(activation=o))
net[0].register_full_backward_hook(lambda m, i, o: store.update(gradient=o[0]))
for _ in range(5):
    opt.zero_grad()
    net(torch.randn(1, 1, 5, 5))[0, 1].backward()
    maps.append((store["activation"] * store["gradient"]).sum(1).detach())
