import torch
from torch import nn

torch.manual_seed(0)
rnn = nn.GRU(2, 3)
opt = torch.optim.Adam(rnn.parameters())


def run_chunk(x, h):
    out, h = rnn(x, h)  # <-
    loss = out.pow(2).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    h.detach()  # <-
    return h


h = None
for _ in range(3):
    h = run_chunk(torch.randn(4, 1, 2), h)  # <-
