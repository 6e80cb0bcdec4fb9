import torch
from torch import nn

torch.manual_seed(0)


class Sparse(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        h = self.fc(x).sigmoid()
        self.penalty = h.mean().detach()  # <-
        return h


net = nn.Sequential(Sparse(), Sparse())
opt = torch.optim.Adam(net.parameters())
for _ in range(3):
    main = net(torch.randn(5, 4)).pow(2).mean()
    opt.zero_grad()
    (main + 0.1 * torch.stack([layer.penalty for layer in net]).mean()).backward()
    opt.step()
