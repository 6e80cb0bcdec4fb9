"""A small captioning pipeline: pretraining, adversarial fine-tuning, evaluation, checkpoints and logging."""

import copy
import io
import math
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

torch.manual_seed(0)


@dataclass
class Config:
    vocabulary: int = 24
    width: int = 16
    heads: int = 2
    length: int = 6
    codes: int = 8
    classes: int = 4
    batch: int = 4
    accumulate: int = 2
    epochs: int = 2
    weights: dict = field(default_factory=lambda: {"caption": 1.0, "match": 0.5, "count": 0.1, "commit": 0.25})


class Pictures(Dataset):
    def __init__(self, size, config):
        self.images = torch.randn(size, 3, 8, 8)
        self.captions = torch.randint(1, config.vocabulary, (size, config.length))
        self.captions[::3, -2:] = 0
        self.counts = torch.rand(size) * 5

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image = self.images[index]
        if torch.rand(()) < 0.5:
            image = image.flip(-1)
        return {"image": image, "caption": self.captions[index], "count": self.counts[index]}


class Residual(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.first = nn.Conv2d(channels, channels, 3, padding=1)
        self.norm = nn.BatchNorm2d(channels)
        self.second = nn.Conv2d(channels, channels, 3, padding=1)
        self.act = nn.ReLU(inplace=True)
        self.gain = nn.Parameter(torch.zeros(1))

    def forward(self, x):
        out = self.second(self.act(self.norm(self.first(x))))
        out = out * self.gain
        out += x
        return self.act(out)


class Vision(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.stem = nn.Conv2d(3, config.width, 2, stride=2)
        self.blocks = nn.ModuleList([Residual(config.width) for _ in range(2)])
        self.position = nn.Parameter(torch.randn(1, 16, config.width) * 0.02)

    def forward(self, images):
        x = self.stem(images)
        for block in self.blocks:
            x = block(x)
        return x.flatten(2).transpose(1, 2) + self.position


class Quantizer(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.register_buffer("book", torch.randn(config.codes, config.width))
        self.register_buffer("usage", torch.ones(config.codes))

    def forward(self, x):
        flat = x.reshape(-1, x.shape[-1])
        distances = flat.pow(2).sum(1, keepdim=True) + self.book.pow(2).sum(1) - 2 * flat @ self.book.T
        chosen = F.one_hot(distances.argmin(1), len(self.book)).float()
        codes = (chosen @ self.book).view_as(x)
        if self.training:
            self.usage.mul_(0.9).add_(chosen.sum(0), alpha=0.1)
            self.book.data.lerp_(chosen.T @ flat.detach() / self.usage[:, None], 0.05)
        commit = F.mse_loss(x, codes)
        return x + (codes - x).detach(), commit


class Attention(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.heads = config.heads
        self.query = nn.Linear(config.width, config.width)
        self.key = nn.Linear(config.width, config.width)
        self.value = nn.Linear(config.width, config.width)
        self.out = nn.Linear(config.width, config.width)
        self.last_weights = None

    def split(self, x):
        return x.unflatten(-1, (self.heads, -1)).transpose(1, 2)

    def forward(self, x, memory, causal=False):
        q, k, v = self.split(self.query(x)), self.split(self.key(memory)), self.split(self.value(memory))
        scores = q @ k.transpose(-1, -2) / math.sqrt(q.shape[-1])
        if causal:
            scores.masked_fill_(torch.ones(scores.shape[-2:]).triu(1).bool(), -math.inf)
        weights = (scores - scores.amax(-1, keepdim=True).detach()).softmax(-1)
        self.last_weights = weights
        return self.out((weights @ v).transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.own, self.cross = Attention(config), Attention(config)
        self.norms = nn.ModuleList(nn.LayerNorm(config.width) for _ in range(3))
        self.mlp = nn.Sequential(nn.Linear(config.width, 32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, config.width))

    def forward(self, x, memory):
        h = self.norms[0](x)
        x = x + self.own(h, h, causal=True)
        x = x + self.cross(self.norms[1](x), memory)
        return x + self.mlp(self.norms[2](x))


class Captioner(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.vision, self.quantizer = Vision(config), Quantizer(config)
        self.embedding = nn.Embedding(config.vocabulary, config.width, padding_idx=0)
        self.layers = nn.ModuleList(Layer(config) for _ in range(2))
        self.words = nn.Linear(config.width, config.vocabulary, bias=False)
        self.words.weight = self.embedding.weight
        self.counter = nn.Linear(config.width, 1)
        self.classifier = nn.Linear(config.width, config.classes)
        self.image_projection = nn.Linear(config.width, 8)
        self.log_scale = nn.Parameter(torch.tensor(1.0))
        self.text_projection = nn.Linear(config.width, 8)

    def decode(self, tokens, memory):
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x, memory)
        return x

    def forward(self, images, tokens):
        patches = self.vision(images)
        memory, commit = self.quantizer(patches)
        hidden, pooled = self.decode(tokens, memory), patches.mean(1)
        image = F.normalize(self.image_projection(pooled), dim=-1)
        text = F.normalize(self.text_projection(hidden.mean(1)), dim=-1)
        return {
            "logits": self.words(hidden),
            "similarity": image @ text.T * self.log_scale.exp(),
            "count": self.counter(pooled).squeeze(-1),
            "classes": self.classifier(pooled),
            "commit": commit,
        }

    @torch.no_grad()
    def describe(self, images, length):
        memory, _ = self.quantizer(self.vision(images))
        tokens = torch.ones(len(images), 1, dtype=torch.long)
        for _ in range(length):
            following = self.words(self.decode(tokens, memory))[:, -1].argmax(-1, keepdim=True)
            tokens = torch.cat([tokens, following], 1)
        return tokens


def objective(out, batch):
    rows = torch.arange(len(out["similarity"]))
    return {
        "caption": F.cross_entropy(out["logits"].transpose(1, 2), batch["caption"][:, 1:], ignore_index=0),
        "match": F.cross_entropy(out["similarity"], rows),
        "count": (out["count"] - batch["count"]).pow(2).mean().add(1e-8).sqrt(),
        "commit": out["commit"],
    }


class Log:
    def __init__(self):
        self.series = defaultdict(list)

    def add(self, values):
        for name, value in values.items():
            self.series[name].append(float(value))

    def means(self):
        return {name: np.mean(values) for name, values in self.series.items()}


class Trainer:
    def __init__(self, config):
        self.config, self.model, self.log = config, Captioner(config), Log()
        self.average = copy.deepcopy(self.model).eval()
        matrices = [p for p in self.model.parameters() if p.dim() > 1]
        vectors = [p for p in self.model.parameters() if p.dim() < 2]
        self.optimizer = torch.optim.AdamW([{"params": matrices}, {"params": vectors, "weight_decay": 0}], lr=3e-3)
        self.schedule = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda step: min(1, step / 3))
        self.train_data = DataLoader(Pictures(24, config), config.batch, shuffle=True)
        self.test_data = DataLoader(Pictures(16, config), config.batch)
        self.best, self.checkpoint = math.inf, None

    def losses(self, model, batch):
        with torch.autocast("cpu", dtype=torch.bfloat16, enabled=False):
            return objective(model(batch["image"], batch["caption"][:, :-1]), batch)

    def update(self):
        self.log.add({"norm": nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)})
        self.optimizer.step()
        self.schedule.step()
        self.optimizer.zero_grad()
        with torch.no_grad():
            self.model.log_scale.clamp_(0, 4)
            for mean, weight in zip(self.average.parameters(), self.model.parameters(), strict=True):
                mean.lerp_(weight, 0.1)

    def epoch(self):
        self.model.train()
        for index, batch in enumerate(self.train_data, 1):
            losses = self.losses(self.model, batch)
            self.log.add(losses)
            total = sum(self.config.weights[name] * loss for name, loss in losses.items())
            (total / self.config.accumulate).backward()
            if index % self.config.accumulate == 0:
                self.update()

    def evaluate(self):
        total = 0.0
        with torch.inference_mode():
            for batch in self.test_data:
                total += self.losses(self.average, batch)["caption"]
        return total.item() / len(self.test_data)

    def pretrain(self):
        for _ in range(self.config.epochs):
            self.epoch()
            if (score := self.evaluate()) < self.best:
                self.best, self.checkpoint = score, io.BytesIO()
                torch.save(
                    {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}, self.checkpoint
                )
        self.checkpoint.seek(0)
        self.model.load_state_dict(torch.load(self.checkpoint)["model"])

    def fine_tune(self):
        self.model.vision.requires_grad_(False)
        critic = nn.Sequential(nn.Linear(self.config.vocabulary, 8), nn.LeakyReLU(0.2), nn.Linear(8, 1))
        critic_optimizer = torch.optim.RMSprop(critic.parameters(), lr=1e-3)
        for batch in self.train_data:
            words = F.gumbel_softmax(self.model(batch["image"], batch["caption"][:, :-1])["logits"], hard=True)
            real = F.one_hot(batch["caption"][:, 1:], self.config.vocabulary).float()
            critic_optimizer.zero_grad()
            gap = critic(words.detach()).mean() - critic(real).mean()
            gap.backward()
            critic_optimizer.step()
            for weight in critic.parameters():
                weight.data.clamp_(-0.5, 0.5)
            (-critic(words).mean()).backward()
            self.update()


def main():
    trainer = Trainer(Config())
    trainer.pretrain()
    trainer.fine_tune()
    print(trainer.log.means(), trainer.average.describe(torch.randn(2, 3, 8, 8), 4))


main()
