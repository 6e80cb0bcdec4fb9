import torch
from torch import nn

torch.manual_seed(0)
cell = nn.Linear(4, 4)
states = torch.zeros(5, 3, 4)
for t in range(1, 5):
    states[t] = torch.tanh(cell(states[t - 1]))  # <-
states.sum().backward()
