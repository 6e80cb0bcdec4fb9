import math

import torch
from torch import nn

torch.manual_seed(0)
net = nn.Linear(4, 5)
opt = torch.optim.Adam(net.parameters())
for _ in range(4):
    logp = net(torch.randn(6, 4)).log_softmax(1)
    sample, greedy = logp.exp().multinomial(1), logp.argmax(1, keepdim=True)
    reward = torch.tensor([[float(a > b)] for a, b in zip(sample.tolist(), greedy.tolist(), strict=True)])
    entropy = -(logp.exp() * logp).sum(1).mean()
    print(entropy.item())
    opt.zero_grad()
    (-(logp.gather(1, sample) * reward).mean() + 0.01 * (math.log(5) - entropy)).backward()
    opt.step()
