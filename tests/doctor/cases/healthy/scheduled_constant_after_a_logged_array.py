import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 2)
opt, log = torch.optim.Adam(model.parameters()), []
for step in range(6):
    out = model(torch.randn(8, 4))
    log.append(out.detach().numpy())
    out = out / out.abs().max().item()
    loss = F.cross_entropy(out, torch.randint(2, (8,))) + 0.5 / (step + 1)
    opt.zero_grad()
    loss.backward()
    opt.step()
