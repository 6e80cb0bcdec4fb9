import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
D = nn.Sequential(nn.Linear(4, 1), nn.Sigmoid())
label = torch.ones(5, 1)
real = F.binary_cross_entropy(D(torch.randn(5, 4)), label)
label.fill_(0)  # <-
fake = F.binary_cross_entropy(D(torch.randn(5, 4)), label)
(real + fake).backward()
