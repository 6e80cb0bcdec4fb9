import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
encoder, decoder = nn.Linear(6, 3), nn.Linear(3, 6)
first = torch.optim.Adam(decoder.parameters())
for _ in range(3):
    first.zero_grad()
    decoder(torch.randn(5, 3)).pow(2).mean().backward()
    first.step()
second = torch.optim.Adam(encoder.parameters())
for _ in range(3):
    x = torch.randn(5, 6)
    second.zero_grad()
    F.mse_loss(decoder(encoder(x)), x).backward()
    second.step()
