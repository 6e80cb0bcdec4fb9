import math

import torch
from torch import nn

torch.manual_seed(0)


class ActNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift, self.log_scale, self.ready = nn.Parameter(torch.zeros(4)), nn.Parameter(torch.zeros(4)), False

    def forward(self, x):
        if not self.ready:
            self.shift.data.copy_(-x.mean(0))
            self.log_scale.data = -x.std(0).log()
            self.ready = True
        return (x + self.shift) * self.log_scale.exp(), self.log_scale.sum()


mix, norm = nn.Linear(4, 4), ActNorm()
opt = torch.optim.Adam([*mix.parameters(), *norm.parameters()])
for _ in range(4):
    z, logdet = norm(mix(torch.randn(9, 4)))
    print(z.std().item())
    opt.zero_grad()
    (0.5 * z.pow(2).sum(1).mean() - logdet - torch.slogdet(mix.weight)[1] + 2 * math.log(2 * math.pi)).backward()
    opt.step()
