import torch
from torch import nn

torch.manual_seed(0)
policy = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
opt = torch.optim.Adam(policy.parameters())
s = torch.randn(6, 4)
old = policy(s).log_softmax(1)[:, 0]  # <-
for _ in range(3):
    ratio = (policy(s).log_softmax(1)[:, 0] - old).exp()
    opt.zero_grad()
    (ratio * torch.randn(6)).mean().backward(retain_graph=True)
    opt.step()  # <-
