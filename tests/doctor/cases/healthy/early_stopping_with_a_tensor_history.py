import torch
from torch import nn

torch.manual_seed(0)
net = nn.Linear(4, 1)
opt = torch.optim.Adam(net.parameters())
plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(opt, patience=0)
history, first = [], None
for _ in range(8):
    loss = net(torch.randn(5, 4)).pow(2).mean()
    first = loss if first is None else first
    opt.zero_grad()
    loss.backward()
    opt.step()
    with torch.no_grad():
        history.append(loss / first)
    plateau.step(loss.item())
