import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Novelty(nn.Module):
    def __init__(self):
        super().__init__()
        self.predictor, self.prior = nn.Linear(4, 3), nn.Linear(4, 3)

    def forward(self, x):
        return F.mse_loss(self.predictor(x), self.prior(x).detach())


novelty = Novelty()
opt = torch.optim.Adam(novelty.predictor.parameters())
for _ in range(4):
    opt.zero_grad()
    novelty(torch.randn(5, 4)).backward()
    opt.step()
