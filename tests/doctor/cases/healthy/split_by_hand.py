import torch
from torch import nn

torch.manual_seed(0)
front, back = nn.Linear(4, 8), nn.Linear(8, 1)
of, ob = torch.optim.SGD(front.parameters(), lr=0.1), torch.optim.SGD(back.parameters(), lr=0.1)
for _ in range(4):
    h = front(torch.randn(6, 4))
    sent = h.detach().requires_grad_()
    ob.zero_grad()
    (back(sent).pow(2).mean() + 0.1 * sent.abs().mean()).backward()
    ob.step()
    of.zero_grad()
    h.backward(sent.grad)
    of.step()
