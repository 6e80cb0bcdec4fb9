import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
teacher, student = nn.Linear(4, 3).eval(), nn.Linear(4, 3)
opt = torch.optim.SGD(student.parameters(), lr=0.1)
for _ in range(4):
    x = torch.randn(6, 4)
    opt.zero_grad()
    F.kl_div(student(x).log_softmax(1), teacher(x).softmax(1), reduction="batchmean").backward()
    opt.step()
