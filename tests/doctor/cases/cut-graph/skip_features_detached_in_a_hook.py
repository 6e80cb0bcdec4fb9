import torch
from torch import nn

torch.manual_seed(0)
stem, head, taken = nn.Linear(4, 4), nn.Linear(4, 1), {}


def hook(module, inputs, output):
    taken["stem"] = output.detach()  # <-


stem.register_forward_hook(hook)
opt = torch.optim.Adam([*stem.parameters(), *head.parameters()])
for _ in range(3):
    stem(torch.randn(5, 4))
    opt.zero_grad()
    head(taken["stem"]).pow(2).mean().backward()
    opt.step()
