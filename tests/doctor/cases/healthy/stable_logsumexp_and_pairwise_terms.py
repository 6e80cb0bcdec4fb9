from collections import deque

import torch
from torch import nn

torch.manual_seed(0)
net = nn.Linear(4, 1)
opt = torch.optim.SGD(net.parameters(), lr=0.1)
recent, best = deque(maxlen=3), None
for _ in range(8):
    s = net(torch.randn(6, 4)).squeeze(1)
    top = s.max().detach()
    loss = top + (s - top).exp().sum().log() + (s[:, None] - s).abs().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    recent.append(loss)
    best = loss if best is None or loss < best else best
