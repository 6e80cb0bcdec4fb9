import copy

import torch
from torch import nn

torch.manual_seed(0)
student = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 5))
average = copy.deepcopy(student)
opt = torch.optim.AdamW(student.parameters())
center = torch.zeros(5)
for step in range(5):
    x = torch.randn(6, 4)
    with torch.no_grad():
        t = average(x + 0.1)
        p = (t - center).softmax(1)
    loss = (p * p.log()).sum(1).mean() - (p * student(x).log_softmax(1)).sum(1).mean()
    opt.zero_grad()
    loss.backward()
    if step < 3:
        for weight in student[2].parameters():
            weight.grad = None
    opt.step()
    with torch.no_grad():
        center = 0.9 * center + 0.1 * t.mean(0)
        torch._foreach_lerp_(list(average.parameters()), list(student.parameters()), 0.01)
