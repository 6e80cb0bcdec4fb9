import torch
from torch import nn

torch.manual_seed(0)


class Mix(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches, self.mix = nn.ModuleList([nn.Linear(4, 2), nn.Linear(4, 2)]), nn.Parameter(torch.ones(2))

    def forward(self, x):
        shares = self.mix.softmax(0).tolist()  # <-
        return sum(share * branch(x) for share, branch in zip(shares, self.branches, strict=True))


net = Mix()
opt = torch.optim.Adam(net.parameters())
for _ in range(3):
    opt.zero_grad()
    loss = net(torch.randn(5, 4)).pow(2).mean()
    print(loss.item())
    loss.backward()
    opt.step()
