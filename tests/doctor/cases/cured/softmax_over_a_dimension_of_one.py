import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Pooler(nn.Module):
    def __init__(self):
        super().__init__()
        self.score = nn.Linear(8, 1, bias=False)
        self.cls = nn.Linear(8, 3)

    def forward(self, seq):
        weights = F.softmax(self.score(seq), dim=1)
        return self.cls((weights * seq).sum(dim=1))


model = Pooler()
opt = torch.optim.Adam(model.parameters(), lr=0.01)
seq, y = torch.randn(12, 5, 8), torch.randint(3, (12,))
for step in range(4):
    opt.zero_grad()
    loss = F.cross_entropy(model(seq), y)
    loss.backward()
    opt.step()
    print(step, loss.item())
