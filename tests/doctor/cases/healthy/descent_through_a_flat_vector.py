import numpy as np
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

torch.manual_seed(0)
net = nn.Linear(4, 2)
for _ in range(5):
    net.zero_grad()
    net(torch.randn(6, 4)).pow(2).mean().backward()
    slope = np.concatenate([p.grad.numpy().ravel() for p in net.parameters()])
    vector_to_parameters(parameters_to_vector(net.parameters()) - 0.1 * torch.from_numpy(slope), net.parameters())
