import torch

torch.manual_seed(0)
w = torch.randn(4, requires_grad=True) / 10  # <-
(torch.randn(9, 4) @ w).pow(2).mean().backward()
with torch.no_grad():
    w -= 0.1 * w.grad
