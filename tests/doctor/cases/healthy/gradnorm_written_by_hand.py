import torch
from torch import nn

torch.manual_seed(0)
shared, heads = nn.Linear(4, 8), nn.ModuleList([nn.Linear(8, 1), nn.Linear(8, 1)])
weights = nn.Parameter(torch.ones(2))
opt, opt_w = torch.optim.Adam([*shared.parameters(), *heads.parameters()]), torch.optim.Adam([weights])
for _ in range(4):
    h = shared(torch.randn(6, 4))
    losses = torch.stack([head(h).pow(2).mean() for head in heads])
    opt.zero_grad()
    (weights * losses).sum().backward(retain_graph=True)
    weights.grad.zero_()
    norms = torch.stack(
        [weights[i] * torch.autograd.grad(losses[i], shared.weight, retain_graph=True)[0].norm() for i in range(2)]
    )
    (norms - norms.mean().detach()).abs().sum().backward(inputs=[weights])
    opt.step()
    opt_w.step()
    weights.data = weights.data * 2 / weights.data.sum()
