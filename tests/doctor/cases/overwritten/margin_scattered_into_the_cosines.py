import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
net = nn.Linear(4, 3)
cosine = net(torch.randn(5, 4)).tanh()
labels = torch.randint(3, (5, 1))
cosine.scatter_add_(1, labels, torch.full((5, 1), -0.3))  # <-
F.cross_entropy(cosine, labels[:, 0]).backward()
