import numpy as np
import torch
from torch import nn

torch.manual_seed(0)
net = nn.Linear(4, 6)
opt = torch.optim.Adam(net.parameters(), lr=0.01)
for _ in range(4):
    out = net(torch.randn(5, 4))
    values = out.detach().numpy()  # <-
    rough = torch.tensor(np.abs(np.diff(values)).mean(), requires_grad=True)  # <-
    opt.zero_grad()
    (out.pow(2).mean() + 0.5 * rough).backward()
    opt.step()
