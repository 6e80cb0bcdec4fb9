import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
enc, predictor, probe = nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 2)
opt = torch.optim.SGD([*enc.parameters(), *predictor.parameters(), *probe.parameters()], lr=0.1)
for _ in range(4):
    x = torch.randn(6, 4)
    a, b = enc(x), enc(x + 0.1)
    loss = -F.cosine_similarity(predictor(a), b.detach()).mean() + F.cross_entropy(
        probe(a.detach()), torch.randint(2, (6,))
    )
    opt.zero_grad()
    loss.backward()
    opt.step()
