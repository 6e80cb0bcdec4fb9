import torch
from torch import nn

torch.manual_seed(0)
cell, out = nn.GRUCell(3, 6), nn.Linear(6, 3)
opt = torch.optim.Adam([*cell.parameters(), *out.parameters()])
window = []
for _ in range(10):
    loss = out(cell(torch.randn(2, 3))).pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    window.append(loss)
    if len(window) > 3:
        window.pop(0)
h, x, text = None, torch.zeros(1, 3), []
for _ in range(30):
    h = cell(x, h)
    x = out(h).softmax(1)
    text.append(x.argmax().item())
