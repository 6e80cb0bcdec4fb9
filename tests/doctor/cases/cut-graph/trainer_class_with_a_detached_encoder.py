import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.emb, self.rnn = nn.Embedding(20, 8), nn.GRU(8, 8, batch_first=True)

    def forward(self, t):
        out, h = self.rnn(self.emb(t))
        return out, h


class Seq2Seq(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.emb, self.cell, self.out = Encoder(), nn.Embedding(20, 8), nn.GRUCell(8, 8), nn.Linear(8, 20)

    def forward(self, t):
        _, h = self.encoder(t)
        h = torch.tensor(h[0].tolist())  # <-
        token, logits = t[:, 0], []
        for _ in range(t.shape[1]):
            h = self.cell(self.emb(token), h)
            logits.append(self.out(h))
            token = logits[-1].argmax(1).detach()
        return torch.stack(logits, 2)


class Trainer:
    def __init__(self):
        self.model = Seq2Seq()
        self.opt = torch.optim.Adam(self.model.parameters())

    def fit(self):
        for _ in range(3):
            t = torch.randint(20, (4, 5))
            loss = F.cross_entropy(self.model(t), t)
            self.opt.zero_grad()
            loss.backward()
            self.opt.step()


Trainer().fit()
