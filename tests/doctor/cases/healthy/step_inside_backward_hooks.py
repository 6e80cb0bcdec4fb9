import torch
from torch import nn

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
opts = {p: torch.optim.Adam([p]) for p in net.parameters()}


def apply(p):
    opts[p].step()
    opts[p].zero_grad()


for p in net.parameters():
    p.register_post_accumulate_grad_hook(apply)
for _ in range(4):
    net(torch.randn(6, 4)).pow(2).mean().backward()
