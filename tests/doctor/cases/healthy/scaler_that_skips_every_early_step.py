import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
opt = torch.optim.Adam(net.parameters())
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**30)
for _ in range(3):
    opt.zero_grad()
    with torch.autocast("cpu", dtype=torch.float16):
        loss = F.cross_entropy(net(torch.randn(5, 4)), torch.randint(3, (5,)))
    scaler.scale(loss).backward()
    scaler.step(opt)
    scaler.update()
