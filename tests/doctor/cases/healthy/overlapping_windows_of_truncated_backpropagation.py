import torch
from torch import nn

torch.manual_seed(0)
cell = nn.RNNCell(2, 3)
opt = torch.optim.SGD(cell.parameters(), lr=0.1)
xs, state = torch.randn(12, 1, 2), torch.zeros(1, 3)
for start in range(8):
    h, states = state, []
    for x in xs[start : start + 4]:
        h = cell(x, h)
        states.append(h)
    opt.zero_grad()
    h.pow(2).mean().backward()
    opt.step()
    state = states[0].detach()
