"""Train a small transformer language model in two stages, with its embedding tied across the cut.

    torchrun --nproc-per-node 2 examples/torchrun_pipeline.py

It uses NCCL if each rank on this machine can have a GPU, and gloo otherwise.
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from splitlab.split.distributed import Pipeline

WORDS, WIDTH = 20, 32


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(WIDTH, 2, 64, batch_first=True) for _ in range(2))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(ids.shape[1], device=ids.device)
        h = self.embedding(ids)
        for block in self.blocks:
            h = block(h, mask)
        return F.linear(h, self.embedding.weight) / WIDTH**0.5


def counting(step: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Runs of consecutive words, and the word after each. The first rank needs the one, and the last the other."""
    first = torch.randint(WORDS, (16, 1), generator=torch.Generator().manual_seed(step))
    ids = (first + torch.arange(6 + step % 3)) % WORDS
    return ids[:, :-1], ids[:, 1:]


def next_word_loss(logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(logits.transpose(1, 2), target)


def main() -> None:
    on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if on_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpu else "gloo")
    torch.manual_seed(0)
    model = LanguageModel()

    pipeline = Pipeline(model, at="blocks.0", example=counting(0)[0], loss=next_word_loss, microbatches=4)
    optimizer = torch.optim.AdamW(pipeline.stage.parameters(), lr=1e-2)
    for step in range(41):
        optimizer.zero_grad()
        loss = pipeline.backward(*counting(step))
        pipeline.clip_grad_norm_(1.0)
        optimizer.step()
        if pipeline.rank == 0 and step % 10 == 0:
            print(f"step {step}: loss {loss:.3f}")

    pipeline.sync()  # Every rank's model now holds all the trained weights.
    if pipeline.rank == 0:
        x, y = counting(1000)
        print(f"accuracy of the whole model: {(model.cpu().eval()(x).argmax(-1) == y).float().mean():.0%}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
