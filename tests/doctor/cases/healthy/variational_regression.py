import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Bayes(nn.Module):
    def __init__(self):
        super().__init__()
        self.mu, self.rho = nn.Parameter(torch.zeros(3, 1)), nn.Parameter(torch.full((3, 1), -3.0))

    def forward(self, x):
        self.q = torch.distributions.Normal(self.mu, F.softplus(self.rho))
        self.w = self.q.rsample()
        return x @ self.w


net = Bayes()
opt = torch.optim.Adam(net.parameters(), lr=0.01)
for _ in range(6):
    x = torch.randn(8, 3)
    fit = torch.stack([F.mse_loss(net(x), x[:, :1]) for _ in range(4)]).mean()
    stuck = torch.distributions.Normal(net.q.loc.detach(), net.q.scale.detach()).log_prob(net.w).sum()
    opt.zero_grad()
    (fit + 0.1 * (stuck + 0.5 * net.w.pow(2).sum())).backward()
    opt.step()
