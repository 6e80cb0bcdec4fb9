import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class LM(nn.Module):
    def __init__(self):
        super().__init__()
        self.emb, self.rnn, self.out = nn.Embedding(9, 4), nn.LSTM(4, 6), nn.Linear(6, 9)

    def forward(self, t, state):
        y, state = self.rnn(self.emb(t), state)
        return self.out(y), state


lm, state = LM(), None
opt = torch.optim.Adam(lm.parameters())
for _ in range(3):
    t = torch.randint(9, (5, 2))
    logits, state = lm(t, state)  # <-
    opt.zero_grad()
    F.cross_entropy(logits.flatten(0, 1), t.flatten()).backward()
    opt.step()
