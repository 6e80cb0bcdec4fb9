import torch
from torch import nn

torch.manual_seed(0)
net = nn.Sequential(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.ReLU(), nn.Conv1d(4, 4, 1), nn.InstanceNorm1d(4))
score = nn.Linear(4, 1)
opt = torch.optim.Adam([*net.parameters(), *score.parameters()])
for _ in range(3):
    h = net(torch.randn(4, 2, 6)).transpose(1, 2)
    opt.zero_grad()
    (score(h).softmax(1) * h).sum(1).pow(2).mean().backward()
    opt.step()
