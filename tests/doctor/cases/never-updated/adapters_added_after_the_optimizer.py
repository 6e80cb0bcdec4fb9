import torch
from torch import nn
from transformers import BertConfig, BertForSequenceClassification

torch.manual_seed(0)
model = BertForSequenceClassification(
    BertConfig(vocab_size=20, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8)
)
opt = torch.optim.AdamW(model.parameters())  # <-
model.resize_token_embeddings(24, mean_resizing=False)
model.classifier = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 2))  # <-
for _ in range(3):
    model(torch.randint(24, (2, 4)), labels=torch.tensor([0, 1])).loss.backward()
    opt.step()
    model.zero_grad()
