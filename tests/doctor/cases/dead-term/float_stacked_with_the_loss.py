import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(2, 3)
opt = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(4):
    out = model(torch.randn(3, 2))
    kl = out.square().mean().item()  # <-
    loss = torch.stack([out.sum(), torch.tensor(kl)]).sum()
    opt.zero_grad()
    loss.backward()
    opt.step()
