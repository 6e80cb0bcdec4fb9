"""The backbone is frozen and run under no_grad on purpose."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
backbone = nn.Sequential(nn.Conv2d(1, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.Flatten())
head = nn.Linear(6 * 16, 3)
model = nn.Sequential(backbone, head)
for p in backbone.parameters():
    p.requires_grad = False
backbone.eval()
opt = torch.optim.Adam(model.parameters(), lr=0.01)
scans, labels = torch.randn(10, 1, 6, 6), torch.randint(3, (10,))

for step in range(4):
    with torch.no_grad():
        feats = backbone(scans)
    loss = F.cross_entropy(head(feats), labels)
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(step, loss.item())
