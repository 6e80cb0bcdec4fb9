import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(2, 3)
opt = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(4):
    out = model(torch.randn(3, 2))
    parts = {"a": out.sum()}
    parts["b"] = out.square().mean().item()  # <-
    w = {"a": 1.0, "b": 0.5}
    loss = 0
    for k, v in parts.items():
        loss = loss + w[k] * v
    opt.zero_grad()
    loss.backward()
    opt.step()
