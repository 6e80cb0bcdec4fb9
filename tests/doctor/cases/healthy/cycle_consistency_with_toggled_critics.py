import itertools

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
ab, ba, da, db = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1), nn.Linear(4, 1)
og = torch.optim.Adam(itertools.chain(ab.parameters(), ba.parameters()))
od = torch.optim.Adam(itertools.chain(da.parameters(), db.parameters()))
pool = []


def trainable(flag):
    for p in itertools.chain(da.parameters(), db.parameters()):
        p.requires_grad = flag


for _ in range(5):
    a, b = torch.randn(3, 4), torch.randn(3, 4)
    fb, fa = ab(a), ba(b)
    trainable(False)
    og.zero_grad()
    ((db(fb) - 1).pow(2).mean() + (da(fa) - 1).pow(2).mean() + F.l1_loss(ba(fb), a) + F.l1_loss(ab(fa), b)).backward()
    og.step()
    trainable(True)
    od.zero_grad()
    pool.append(fb.data)
    ((db(b) - 1).pow(2).mean() + db(pool[0].detach()).pow(2).mean()).backward()
    ((da(a) - 1).pow(2).mean() + da(fa.detach()).pow(2).mean()).backward()
    od.step()
