import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
net, vgg = nn.Conv2d(1, 1, 3, padding=1), nn.Conv2d(1, 4, 3).requires_grad_(False)
opt = torch.optim.Adam(net.parameters())
for _ in range(3):
    x = torch.randn(2, 1, 6, 6)
    out = net(x)
    with torch.no_grad():  # <-
        mine, theirs = vgg(out), vgg(x)  # <-
    terms = {"pixel": F.l1_loss(out, x), "perceptual": F.mse_loss(mine, theirs)}
    opt.zero_grad()
    sum(terms.values()).backward()
    opt.step()
