"""The tower has its own learning rate in the optimizer but its grads are None."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 6, 3)

    @torch.no_grad()  # <-
    def forward(self, images):  # <-
        return self.conv(images).relu().mean((2, 3))  # <-


tower, projector = Tower(), nn.Linear(6, 4)
optimizer = torch.optim.AdamW(
    [
        {"params": tower.parameters(), "lr": 1e-3},
        {"params": projector.parameters(), "lr": 1e-2},
    ]
)
images, labels = torch.randn(8, 3, 8, 8), torch.randint(4, (8,))
for step in range(3):
    loss = F.cross_entropy(projector(tower(images)), labels)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(step, loss.item())
