import torch
from transformers import LlamaConfig, LlamaForCausalLM, MixtralConfig, MixtralForCausalLM, ViTConfig, ViTModel

torch.manual_seed(0)
small = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
text = small | {"vocab_size": 30, "num_key_value_heads": 2}
models = [LlamaForCausalLM(LlamaConfig(**text)), MixtralForCausalLM(MixtralConfig(**text, output_router_logits=True))]
for model in models:
    opt = torch.optim.AdamW(model.parameters())
    model.gradient_checkpointing_enable({"use_reentrant": True})
    for _ in range(3):
        ids = torch.randint(30, (2, 5))
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = model(ids, labels=ids).loss
        loss.backward()
        opt.step()
        opt.zero_grad()
vit = ViTModel(ViTConfig(**small, image_size=8, patch_size=4), use_mask_token=True)
opt = torch.optim.AdamW(vit.parameters())
for _ in range(3):
    vit(torch.randn(2, 3, 8, 8)).last_hidden_state[:, 0, :3].pow(2).mean().backward()
    opt.step()
    opt.zero_grad()
