import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
student = torch.jit.script(nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)))
opt = torch.optim.Adam(student.parameters())
for _ in range(4):
    x = torch.randn(2, 3, 8)
    with torch.no_grad():
        want = layer(x)
    opt.zero_grad()
    F.mse_loss(student(x), want).backward()
    opt.step()
