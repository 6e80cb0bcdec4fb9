import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class MoCo(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder_q, self.encoder_k = nn.Linear(4, 3), nn.Linear(4, 3)
        for q, k in zip(self.encoder_q.parameters(), self.encoder_k.parameters(), strict=True):
            k.data.copy_(q.data)
        self.register_buffer("queue", torch.randn(3, 8))

    def forward(self, a, b):
        q = F.normalize(self.encoder_q(a))
        with torch.no_grad():
            for pq, pk in zip(self.encoder_q.parameters(), self.encoder_k.parameters(), strict=True):
                pk.data = pk.data * 0.99 + pq.data * 0.01
            k = F.normalize(self.encoder_k(b))
        logits = torch.cat([(q * k).sum(1, keepdim=True), q @ self.queue.clone().detach()], 1)
        self.queue[:, :4] = k.T
        return F.cross_entropy(logits, torch.zeros(4, dtype=torch.long))


model = MoCo()
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(4):
    opt.zero_grad()
    model(torch.randn(4, 4), torch.randn(4, 4)).backward()
    opt.step()
