import torch
from torch import nn

torch.manual_seed(0)
cell = nn.LSTMCell(2, 3)
opt = torch.optim.Adam(cell.parameters())
h, c = torch.zeros(1, 3), torch.zeros(1, 3)
for _ in range(3):
    h = h.detach()  # <-
    for _ in range(3):
        h, c = cell(torch.randn(1, 2), (h, c))  # <-
    opt.zero_grad()
    h.pow(2).sum().backward()
    opt.step()
