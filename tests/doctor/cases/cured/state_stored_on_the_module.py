import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(1, 8, batch_first=True)
        self.out = nn.Linear(8, 1)
        self.state = None

    def forward(self, x):
        y, state = self.rnn(x, self.state)
        self.state = state.detach()
        return self.out(y)


model = Forecaster()
opt = torch.optim.Adam(model.parameters(), lr=0.01)
wave = torch.sin(torch.arange(41) * 0.3).view(1, -1, 1)
for start in range(0, 40, 10):
    loss = F.mse_loss(model(wave[:, start : start + 10]), wave[:, start + 1 : start + 11])
    opt.zero_grad()
    loss.backward()
    opt.step()
    print(start, loss.item())
