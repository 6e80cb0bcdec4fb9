import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
net = nn.Conv2d(1, 1, 3, padding=1)
opt = torch.optim.Adam(net.parameters())


def dice(logits, mask):
    hard = (logits.sigmoid() > 0.5).float()  # <-
    return 1 - (2 * (hard * mask).sum() + 1) / (hard.sum() + mask.sum() + 1)


for _ in range(3):
    x = torch.randn(2, 1, 6, 6)
    mask, logits = (x > 0).float(), net(x)
    loss = F.binary_cross_entropy_with_logits(logits, mask)
    loss += dice(logits, mask)
    opt.zero_grad()
    loss.backward()
    opt.step()
