import torch
from torch import nn

torch.manual_seed(0)
enc = nn.Linear(4, 4)
queue = torch.randn(8, 4)
q = enc(torch.randn(2, 4))
loss = (q @ queue.T).logsumexp(1).mean()
queue[:2] = q.detach()  # <-
loss.backward()
