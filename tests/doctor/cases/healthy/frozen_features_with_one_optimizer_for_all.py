import torch
from torch import nn

torch.manual_seed(0)


class Classifier(nn.Module):
    def __init__(self, freeze):
        super().__init__()
        self.features, self.head, self.freeze = nn.Linear(4, 4), nn.Linear(4, 2), freeze

    def forward(self, x):
        with torch.set_grad_enabled(not self.freeze):
            x = self.features(x)
        return self.head(x)


net = Classifier(freeze=True)
net.features.eval()
opt = torch.optim.Adam(net.parameters())
for _ in range(3):
    opt.zero_grad()
    net(torch.randn(5, 4)).pow(2).mean().backward()
    opt.step()
