import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
enc = nn.Linear(4, 4)
opt = torch.optim.Adam(enc.parameters())
for _ in range(4):
    chunks = torch.randn(3, 2, 4)
    with torch.no_grad():
        reps = torch.cat([enc(chunk) for chunk in chunks])
    reps.requires_grad_()
    F.cross_entropy(reps @ reps.T, torch.arange(6)).backward()
    opt.zero_grad()
    for chunk, grad in zip(chunks, reps.grad.split(2), strict=True):
        (enc(chunk) * grad).sum().backward()
    opt.step()
