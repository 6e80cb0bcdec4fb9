import torch
from torch import nn

torch.manual_seed(0)
router, experts = nn.Linear(4, 3), nn.Parameter(torch.randn(3, 4, 4))
opt = torch.optim.Adam([*router.parameters(), experts])
for _ in range(3):
    x = torch.randn(6, 4)
    top, chosen = router(x).topk(1)
    gate = top.softmax(-1)  # <-
    opt.zero_grad()
    (gate * torch.einsum("bi,bij->bj", x, experts[chosen[:, 0]])).pow(2).mean().backward()
    opt.step()
