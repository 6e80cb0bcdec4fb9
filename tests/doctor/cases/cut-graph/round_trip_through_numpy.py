"""The convolution before the numpy step has grad None; only the last layer trains."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(1, 4, 3, padding=1)
        self.fc = nn.Linear(4 * 10, 2)

    def forward(self, x):
        h = torch.tanh(self.conv(x))
        arr = h.detach().cpu().numpy()  # <-
        h = torch.from_numpy(arr.cumsum(axis=-1))  # <-
        return self.fc(h.flatten(1))


net = Net()
opt = torch.optim.SGD(net.parameters(), lr=0.01, momentum=0.9)
signal, label = torch.randn(16, 1, 10), torch.randint(2, (16,))
for i in range(5):
    opt.zero_grad()
    loss = F.cross_entropy(net(signal), label)
    loss.backward()
    opt.step()
    print(i, loss.item())
