"""An (N, 1) prediction against an (N,) target averages N x N pairs."""

import torch
from torch import nn

torch.manual_seed(0)
area = torch.randn(50, 3)
rent = area @ torch.tensor([2.0, -1.0, 0.5]) + 4
model = nn.Linear(3, 1)
criterion = nn.MSELoss()
optimizer = torch.optim.SGD(model.parameters(), lr=0.3)

for epoch in range(6):
    optimizer.zero_grad()
    prediction = model(area)
    loss = criterion(prediction, rent)  # <-
    loss.backward()
    optimizer.step()
    print(epoch, loss.item())
