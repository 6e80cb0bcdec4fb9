import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
world, controller = nn.Linear(4, 3), nn.Linear(3, 1)
ow, oc = torch.optim.Adam(world.parameters()), torch.optim.Adam(controller.parameters())
for _ in range(4):
    s = torch.randn(6, 3)
    model_loss = F.mse_loss(world(torch.cat([s, controller(s).detach()], 1)), s)
    ow.zero_grad()
    model_loss.backward()
    ow.step()
    cost = 0
    for _ in range(5):
        s = world(torch.cat([s, controller(s)], 1))
        cost = cost + s.pow(2).mean()
    oc.zero_grad()
    cost.backward()
    oc.step()
