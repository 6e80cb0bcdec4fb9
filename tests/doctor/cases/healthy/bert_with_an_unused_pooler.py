import torch
import torch.nn.functional as F
from torch import nn
from transformers import BertConfig, BertModel

torch.manual_seed(0)
bert = BertModel(
    BertConfig(vocab_size=50, hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=16)
)
head = nn.Linear(16, 3)
opt = torch.optim.AdamW([*bert.parameters(), *head.parameters()])
for _ in range(3):
    ids = torch.randint(1, 50, (4, 6))
    out = bert(ids, attention_mask=torch.ones_like(ids))
    logits = head(out.last_hidden_state.mean(1))
    loss = F.cross_entropy(logits, ids[:, 0] % 3)
    print(loss.item(), (logits.argmax(1) == 0).float().mean().item())
    loss.backward()
    print([p.norm().item() for p in bert.parameters()], [p.grad is None for p in bert.parameters()])
    opt.step()
    opt.zero_grad()
