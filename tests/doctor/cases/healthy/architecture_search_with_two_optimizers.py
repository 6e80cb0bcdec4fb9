import torch
from torch import nn

torch.manual_seed(0)
ops, alpha = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)]), torch.zeros(2, requires_grad=True)
ow, oa = torch.optim.SGD(ops.parameters(), lr=0.1), torch.optim.Adam([alpha])


def loss():
    x = torch.randn(5, 4)
    return sum(w * op(x) for w, op in zip(alpha.softmax(0), ops, strict=True)).pow(2).mean()


for _ in range(4):
    oa.zero_grad()
    loss().backward()
    oa.step()
    ow.zero_grad()
    loss().backward()
    ow.step()
