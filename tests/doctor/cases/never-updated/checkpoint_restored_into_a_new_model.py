import io

import torch
from torch import nn

torch.manual_seed(0)
net, file = nn.Linear(4, 1), io.BytesIO()
opt = torch.optim.Adam(net.parameters())  # <-
torch.save(net, file)
file.seek(0)
net = torch.load(file, weights_only=False)  # <-
for _ in range(3):
    opt.zero_grad()
    net(torch.randn(5, 4)).pow(2).mean().backward()
    opt.step()
