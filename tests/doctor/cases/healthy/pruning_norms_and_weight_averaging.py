import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

torch.manual_seed(0)
net = nn.Sequential(
    parametrizations.spectral_norm(nn.Linear(4, 8)),
    nn.BatchNorm1d(8),
    nn.ReLU(inplace=True),
    nn.utils.spectral_norm(nn.Linear(8, 8)),
    nn.Linear(8, 2),
)
opt = torch.optim.SGD(net.parameters(), lr=0.1)
for step in range(6):
    if step == 2:
        prune.l1_unstructured(net[4], "weight", 0.3)
    opt.zero_grad(set_to_none=False)
    net(torch.randn(6, 4)).pow(2).mean().backward()
    opt.step()
