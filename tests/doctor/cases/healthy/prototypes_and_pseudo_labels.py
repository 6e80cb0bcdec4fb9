import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
net, head = nn.Linear(4, 6), nn.Linear(6, 3)
opt = torch.optim.Adam([*net.parameters(), *head.parameters()])
for _ in range(4):
    x, u = torch.randn(6, 4), torch.randn(6, 4)
    confidence, guess = head(net(u)).detach().softmax(1).max(1)
    keep = confidence > 0.95
    extra = F.cross_entropy(head(net(u + 0.1))[keep], guess[keep]) if keep.any() else torch.tensor(0.0)
    masked = (F.cross_entropy(head(net(u - 0.1)), guess, reduction="none") * keep).mean()
    nothing = keep.float().sum() * 0.0
    opt.zero_grad()
    (F.cross_entropy(head(net(x)), torch.randint(3, (6,))) + extra + masked + nothing).backward()
    opt.step()
