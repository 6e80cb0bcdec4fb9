import torch
from torch import nn

torch.manual_seed(0)
front, middle, head = nn.Linear(4, 4), nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 1)
opt = torch.optim.Adam([*front.parameters(), *head.parameters()])
for _ in range(3):
    h = front(torch.randn(5, 4))
    with torch.inference_mode():  # <-
        h = middle(h)  # <-
    opt.zero_grad()
    head(h.clone()).pow(2).mean().backward()
    opt.step()
