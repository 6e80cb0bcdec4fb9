import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
router, experts = nn.Linear(4, 3), nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
router.bias.data[2] = -20
opt = torch.optim.Adam([*router.parameters(), *experts.parameters()])
for _ in range(3):
    x = torch.randn(8, 4)
    gates = router(x).softmax(1)
    mask = F.one_hot(gates.argmax(1), 3).float()
    out = sum(expert(x) * mask[:, i : i + 1] for i, expert in enumerate(experts)) * gates.amax(1, keepdim=True)
    opt.zero_grad()
    F.mse_loss(out, x).backward()
    opt.step()
