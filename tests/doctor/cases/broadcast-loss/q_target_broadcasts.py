import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
q, target = nn.Linear(4, 2), nn.Linear(4, 2)
opt = torch.optim.SGD(q.parameters(), lr=0.1)
for _ in range(3):
    s, r, a = torch.randn(9, 4), torch.randn(9), torch.randint(2, (9, 1))
    with torch.no_grad():
        y = r + 0.9 * target(s).max(1, keepdim=True).values  # <-
    loss = F.smooth_l1_loss(q(s).gather(1, a), y)  # <-
    opt.zero_grad()
    loss.backward()
    opt.step()
