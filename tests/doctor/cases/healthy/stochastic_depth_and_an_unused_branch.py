import torch
from torch import nn

torch.manual_seed(0)
blocks, spare = nn.ModuleList(nn.Linear(4, 4) for _ in range(3)), nn.Linear(4, 4)
opt = torch.optim.Adam([*blocks.parameters(), *spare.parameters()])
for _ in range(3):
    h = torch.randn(2, 4)
    for block, rate in zip(blocks, (0.0, 0.5, 0.99), strict=True):
        keep = (torch.rand(2, 1) >= rate).float()
        h = h + block(h) * keep
    opt.zero_grad()
    h.pow(2).mean().backward()
    print(spare(h).mean().item())
    opt.step()
