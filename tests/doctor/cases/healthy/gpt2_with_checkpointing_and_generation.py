import torch
from transformers import GPT2Config, GPT2LMHeadModel

torch.manual_seed(0)
gpt = GPT2LMHeadModel(
    GPT2Config(vocab_size=50, n_embd=16, n_layer=2, n_head=2, n_positions=16, bos_token_id=0, eos_token_id=0)
)
gpt.gradient_checkpointing_enable()
opt = torch.optim.AdamW(gpt.parameters())
warmup = torch.optim.lr_scheduler.LambdaLR(opt, lambda step: step / 10)
for _ in range(4):
    gpt.train()
    ids = torch.randint(1, 50, (2, 6))
    gpt(ids, labels=ids).loss.backward()
    opt.step()
    warmup.step()
    gpt.zero_grad()
    gpt.eval().generate(ids[:1, :2], max_new_tokens=3, pad_token_id=0)
