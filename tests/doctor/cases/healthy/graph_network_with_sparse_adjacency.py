import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
adjacency = (torch.rand(6, 6) < 0.4).float().to_sparse()
a, b = nn.Linear(3, 4), nn.Linear(4, 2)
opt = torch.optim.Adam([*a.parameters(), *b.parameters()])
x, edges = torch.randn(6, 3), torch.randint(6, (2, 10))
for _ in range(4):
    h = torch.sparse.mm(adjacency, a(x)).relu()
    out = torch.zeros(6, 4).index_add_(0, edges[1], h[edges[0]])
    out = out / torch.bincount(edges[1], minlength=6).clamp(min=1).unsqueeze(1)
    opt.zero_grad()
    F.cross_entropy(b(out)[:3], torch.tensor([0, 1, 0])).backward()
    opt.step()
