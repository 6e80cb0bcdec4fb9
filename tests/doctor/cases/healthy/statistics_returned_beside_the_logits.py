import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head, self.probe = nn.Linear(4, 6), nn.Linear(6, 2), nn.Linear(6, 1)

    def forward(self, x):
        h = self.body(x)
        self.spread = self.probe(h).std().item()
        return {"logits": self.head(h), "probe": 100 * self.probe(h).mean().item()}, self.probe(h).tolist()


def criterion(out, y, step):
    return F.cross_entropy(out["logits"], y) + 0.1 * step


net = Net()
opt = torch.optim.Adam(net.parameters())
for step in range(6):
    out, rows = net(torch.randn(8, 4))
    opt.zero_grad()
    (criterion(out, torch.randint(2, (8,)), step) / len(rows)).backward()
    opt.step()
