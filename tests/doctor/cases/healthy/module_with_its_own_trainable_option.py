import torch
from torch import nn

torch.manual_seed(0)


class Table(nn.Module):
    def __init__(self, trainable):
        super().__init__()
        self.trainable = trainable
        self.table = nn.Embedding(9, 4).requires_grad_(trainable)
        self.project = nn.Linear(4, 2)

    def forward(self, ids):
        return self.project(self.table(ids))


net = Table(trainable=False)
opt = torch.optim.Adam(net.parameters())
for _ in range(3):
    opt.zero_grad()
    net(torch.randint(9, (5,))).pow(2).mean().backward()
    opt.step()
