import torch

torch.manual_seed(0)
w = torch.randn(4, requires_grad=True)
x = torch.randn(9, 4)
for _ in range(4):
    (x @ w).pow(2).mean().backward()  # <-
    with torch.no_grad():
        w -= 0.1 * w.grad  # <-
