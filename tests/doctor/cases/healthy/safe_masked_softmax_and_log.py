import torch
from torch import nn

torch.manual_seed(0)
net = nn.Linear(4, 4)
opt = torch.optim.Adam(net.parameters())
mask = torch.tensor([[True, True, False, False]] * 3)
for _ in range(3):
    logits = net(torch.randn(3, 4)) + mask.float().log()
    dist = torch.distributions.Categorical(logits=logits)
    opt.zero_grad()
    (-dist.log_prob(dist.sample()).mean() - 0.1 * dist.entropy().mean()).backward()
    opt.step()
