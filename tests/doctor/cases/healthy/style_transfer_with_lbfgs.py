import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
features = nn.Sequential(nn.Conv2d(1, 3, 3), nn.ReLU(), nn.Conv2d(3, 3, 3))
want = features(torch.rand(1, 1, 8, 8)).detach()
image = torch.rand(1, 1, 8, 8, requires_grad=True)
opt = torch.optim.LBFGS([image], max_iter=4)


def closure():
    with torch.no_grad():
        image.clamp_(0, 1)
    opt.zero_grad()
    loss = F.mse_loss(features(image), want)
    loss.backward()
    return loss


for _ in range(3):
    opt.step(closure)
