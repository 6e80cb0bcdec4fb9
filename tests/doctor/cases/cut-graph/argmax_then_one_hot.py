"""The sender's grads are None because its output goes through argmax and one_hot."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
sender = nn.Linear(6, 5)
receiver = nn.Sequential(nn.Linear(5, 16), nn.ReLU(), nn.Linear(16, 6))
opt = torch.optim.Adam(list(sender.parameters()) + list(receiver.parameters()), lr=0.01)
objects = torch.randn(32, 6)

for step in range(4):
    logits = sender(objects)
    symbol = logits.argmax(dim=1)  # <-
    message = F.one_hot(symbol, 5).float()  # <-
    loss = F.mse_loss(receiver(message), objects)
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
