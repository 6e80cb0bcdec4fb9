import torch
from torch import nn

torch.manual_seed(0)
meta = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1))
outer = torch.optim.SGD(meta.parameters(), lr=0.5)
for _ in range(4):
    learner = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1))
    learner.load_state_dict(meta.state_dict())
    inner = torch.optim.SGD(learner.parameters(), lr=0.1)
    for _ in range(2):
        inner.zero_grad()
        learner(torch.randn(5, 1)).pow(2).mean().backward()
        inner.step()
    for p, q in zip(meta.parameters(), learner.parameters(), strict=True):
        if p.grad is None:
            p.grad = torch.zeros_like(p)
        p.grad.data.add_(p.data - q.data)
    outer.step()
    outer.zero_grad(set_to_none=False)
