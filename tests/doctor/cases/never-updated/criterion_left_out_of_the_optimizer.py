import torch
from torch import nn

torch.manual_seed(0)


class Weighted(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_vars = nn.Parameter(torch.zeros(2))

    def forward(self, losses):
        return (torch.stack(losses) * (-self.log_vars).exp() + self.log_vars).sum()


net, criterion = nn.Linear(4, 2), Weighted()
opt = torch.optim.Adam(net.parameters())  # <-
for _ in range(4):
    out = net(torch.randn(6, 4))
    opt.zero_grad()
    criterion([out[:, 0].pow(2).mean(), out[:, 1].abs().mean()]).backward()
    opt.step()
