import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
p = nn.Linear(4, 1)(torch.randn(5, 4)).sigmoid()
p.squeeze_(1)  # <-
F.binary_cross_entropy(p, torch.ones(5)).backward()
