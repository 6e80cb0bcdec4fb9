import torch
from torch import nn
from torch.autograd import forward_ad

torch.manual_seed(0)
w = nn.Parameter(torch.randn(5, dtype=torch.cfloat))
opt = torch.optim.Adam([w])
for _ in range(3):
    opt.zero_grad()
    torch.fft.irfft(torch.fft.rfft(torch.randn(2, 8)) * w).pow(2).mean().backward()
    opt.step()
    with forward_ad.dual_level():
        forward_ad.unpack_dual(forward_ad.make_dual(torch.ones(5), torch.ones(5)) * w.abs())
torch.autograd.gradcheck(torch.sin, torch.randn(3, dtype=torch.double, requires_grad=True))
