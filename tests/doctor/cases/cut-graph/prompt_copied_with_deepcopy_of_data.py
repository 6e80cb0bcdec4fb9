import torch
from torch import nn

torch.manual_seed(0)
prompt, lm = nn.Parameter(torch.randn(2, 4)), nn.Linear(4, 3)
opt = torch.optim.Adam([prompt, *lm.parameters()])
for _ in range(3):
    x = torch.randn(6, 4)
    x[:2] = prompt.data  # <-
    opt.zero_grad()
    lm(x).pow(2).mean().backward()
    opt.step()
