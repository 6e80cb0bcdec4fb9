import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
router, experts = nn.Linear(4, 4), nn.ModuleList(nn.Linear(4, 4) for _ in range(4))
with torch.no_grad():
    router.bias[3] = -50
opt = torch.optim.Adam([*router.parameters(), *experts.parameters()])
for _ in range(3):
    x = torch.randn(12, 4)
    gate, choice = router(x).softmax(1).max(1)
    out = torch.zeros_like(x)
    for index, expert in enumerate(experts):
        rows = choice == index
        out[rows] = expert(x[rows]) * gate[rows, None]
    opt.zero_grad()
    F.mse_loss(out, x).backward()
    opt.step()
