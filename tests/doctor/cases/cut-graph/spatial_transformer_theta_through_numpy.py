import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Aligner(nn.Module):
    def __init__(self):
        super().__init__()
        self.locate, self.classify = nn.Linear(16, 6), nn.Linear(16, 2)

    def forward(self, x):
        theta = self.locate(x.flatten(1))
        theta = torch.Tensor(np.clip(theta.cpu().data.numpy(), -1, 1)).view(-1, 2, 3)  # <-
        grid = F.affine_grid(theta, x.shape, align_corners=False)
        return self.classify(F.grid_sample(x, grid, align_corners=False).flatten(1))


net = Aligner()
opt = torch.optim.Adam(net.parameters())
for _ in range(3):
    loss = F.cross_entropy(net(torch.randn(3, 1, 4, 4)), torch.randint(2, (3,)))
    print(loss.item())
    opt.zero_grad()
    loss.backward()
    opt.step()
