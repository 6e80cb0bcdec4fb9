import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
net = nn.Linear(4, 3)
opt = torch.optim.Adam(net.parameters())


def consistency(a, b):
    return F.kl_div(a.detach().log_softmax(1), b.detach().softmax(1), reduction="batchmean")  # <-


for step in range(4):
    x = torch.randn(5, 4)
    logits = net(x)
    loss = F.cross_entropy(logits, torch.randint(3, (5,))) + min(1, (step + 1) / 3) * consistency(net(x + 0.1), logits)
    opt.zero_grad()
    loss.backward()
    opt.step()
