import torch
from torch import nn

torch.manual_seed(0)


class MLP(nn.Module):
    def __init__(self, width, depth):
        super().__init__()
        self.hidden = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))
        self.out = nn.Linear(width, 1)

    def forward(self, x):
        for layer in self.hidden:
            x = torch.tanh(layer(x))
        return self.out(x)


model = MLP(8, 3)
criterion = nn.MSELoss()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
X, Y = torch.randn(32, 8), torch.randn(32, 1)
for epoch in range(5):
    optimizer.zero_grad()
    loss = criterion(model(X), Y)
    loss.backward()
    optimizer.step()
    print(epoch, loss.item())
