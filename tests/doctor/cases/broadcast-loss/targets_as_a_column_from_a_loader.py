import torch
from torch import nn

torch.manual_seed(0)
data = torch.utils.data.TensorDataset(torch.randn(12, 4), torch.randn(12, 1))
net = nn.Linear(4, 1)
opt = torch.optim.SGD(net.parameters(), lr=0.1)
for x, y in torch.utils.data.DataLoader(data, 4):
    loss = torch.sqrt(torch.square(net(x).squeeze() - y).sum() / len(y))  # <-
    opt.zero_grad()
    loss.backward()
    opt.step()
