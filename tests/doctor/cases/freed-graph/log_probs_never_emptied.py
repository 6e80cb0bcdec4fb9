import torch
from torch import nn

torch.manual_seed(0)
policy = nn.Linear(4, 2)
opt = torch.optim.Adam(policy.parameters())
log_probs = []  # <-
for _ in range(3):
    for _ in range(4):
        dist = torch.distributions.Categorical(logits=policy(torch.randn(4)))
        log_probs.append(dist.log_prob(dist.sample()))  # <-
    loss = -torch.stack(log_probs).sum()  # <-
    opt.zero_grad()
    loss.backward()
    opt.step()
