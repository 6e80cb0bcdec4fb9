import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
cell, head = nn.LSTMCell(1, 8), nn.Linear(8, 2)
opt = torch.optim.Adam([*cell.parameters(), *head.parameters()])
for _ in range(5):
    ys, state, prev, loss = torch.randn(6, 4, 1), None, torch.zeros(4, 1), 0.0
    for t, y in enumerate(ys):
        state = cell(prev, state)
        mu, s = head(state[0]).chunk(2, 1)
        d = torch.distributions.Normal(mu, F.softplus(s))
        loss = loss - d.log_prob(y).mean()
        prev = d.sample() if t % 2 else y
    opt.zero_grad()
    loss.backward()
    opt.step()
