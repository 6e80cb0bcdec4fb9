import torch
from torch import nn

torch.manual_seed(0)


class Lookahead(torch.optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, {})
        self.inner, self.count = inner, 0
        self.slow = [p.detach().clone() for p in inner.param_groups[0]["params"]]

    def step(self):
        self.inner.step()
        self.count += 1
        if self.count % 2 == 0:
            for slow, p in zip(self.slow, self.inner.param_groups[0]["params"], strict=True):
                p.data.copy_(slow.lerp_(p.data, 0.5))


net = nn.Linear(4, 2)
opt = Lookahead(torch.optim.Adam(net.parameters()))
for _ in range(5):
    opt.zero_grad()
    net(torch.randn(5, 4)).pow(2).mean().backward()
    opt.step()
