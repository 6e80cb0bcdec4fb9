import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.time, self.null = nn.Embedding(10, 8), nn.Parameter(torch.zeros(8))
        self.label, self.net = nn.Embedding(3, 8), nn.Sequential(nn.Linear(10, 16), nn.SiLU(), nn.Linear(16, 2))
        nn.init.zeros_(self.net[-1].weight)

    def forward(self, x, t, y, drop):
        c = torch.where(drop[:, None], self.null, self.label(y))
        return self.net(torch.cat([x, self.time(t) + c], 1))


model = Denoiser()
shadow = {k: v.clone() for k, v in model.state_dict().items()}
opt = torch.optim.AdamW(model.parameters(), lr=1e-2)
keep = torch.linspace(0.99, 0.5, 10).cumprod(0)
for _ in range(5):
    x, t, noise = torch.randn(4, 2), torch.randint(10, (4,)), torch.randn(4, 2)
    noisy = keep[t].sqrt()[:, None] * x + (1 - keep[t]).sqrt()[:, None] * noise
    loss = (
        F.mse_loss(model(noisy, t, torch.randint(3, (4,)), torch.rand(4) < 0.01), noise, reduction="none").mean(1)
        * keep[t]
    ).mean()
    loss.backward()
    opt.step()
    opt.zero_grad(set_to_none=True)
    for k, v in model.state_dict().items():
        shadow[k].mul_(0.99).add_(v, alpha=0.01)
model.load_state_dict(shadow)
