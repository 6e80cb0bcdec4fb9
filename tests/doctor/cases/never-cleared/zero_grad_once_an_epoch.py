"""Gradients are cleared once per epoch, so later batches step on the sum of earlier gradients."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(10, 20), nn.ReLU(), nn.Linear(20, 3))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
dataset = torch.utils.data.TensorDataset(torch.randn(48, 10), torch.randint(3, (48,)))
loader = torch.utils.data.DataLoader(dataset, batch_size=16)

for epoch in range(2):
    optimizer.zero_grad()  # <-
    for xb, yb in loader:
        loss = F.cross_entropy(model(xb), yb)
        loss.backward()  # <-
        optimizer.step()  # <-
    print(epoch, loss.item())
