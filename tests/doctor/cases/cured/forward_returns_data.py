import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.emb = nn.EmbeddingBag(50, 12)
        self.out = nn.Linear(12, 4)

    def forward(self, tokens):
        return self.out(self.emb(tokens))


model = Tagger()
optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
tokens, tags = torch.randint(50, (16, 6)), torch.randint(4, (16,))
for epoch in range(4):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(tokens), tags)
    loss.backward()
    optimizer.step()
    print(epoch, loss.item())
