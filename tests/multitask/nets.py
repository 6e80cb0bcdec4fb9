"""Small multi-task models in float64. Each has `shared`, `features(x)` and `heads`, and returns a list of losses."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


class Plain(nn.Module):
    shape = (5, 6)

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(6, 6), nn.Linear(6, 6)
        self.outs = nn.ModuleList(nn.Linear(6, 2) for _ in range(3))

    @property
    def shared(self):
        return list(self.last.parameters())

    def features(self, x):
        return self.last(self.first(x).tanh()).tanh()

    def head(self, task, features):
        return 3**task * (self.outs[task](features) - 1).square().mean()

    @property
    def heads(self):
        return [lambda features, task=task: self.head(task, features) for task in range(3)]

    def forward(self, x):
        features = self.features(x)
        return [head(features) for head in self.heads]


class Skip(Plain):
    """One head also sees the layer before, and both layers are measured."""

    shared = property(lambda self: [*self.first.parameters(), *self.last.parameters()])

    def features(self, x):
        low = self.first(x).tanh()
        return {"low": low, "high": [self.last(low).sigmoid()]}

    def head(self, task, features):
        return super().head(task, features["high"][0] + (features["low"] if task == 1 else 0))


class Tied(Plain):
    """The shared layer is used twice in the trunk, and again by a head."""

    def features(self, x):
        return self.last(self.first(self.last(x).tanh()).tanh()).tanh()

    def head(self, task, features):
        return super().head(task, F.linear(features, self.last.weight.T) if task == 2 else features)


class Tree(Plain):
    """Two of the tasks share a further layer."""

    def __init__(self):
        super().__init__()
        self.branch = nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6), nn.GELU())

    def features(self, x):
        features = super().features(x)
        return features, self.branch(features)

    def head(self, task, features):
        return super().head(task, features[task > 0])


class Dependent(Plain):
    """The second loss is made from the first, and the third is the first again."""

    def forward(self, x):
        a, b, _ = super().forward(x)
        return [a, a * b + a.sqrt(), a]


class Fused(Plain):
    """One output layer and one loss vector for all tasks."""

    def forward(self, x):
        return list((self.first(self.features(x))[:, :3] - 1).square().mean(0))


class Conv(Plain):
    shape = (4, 2, 4, 3)

    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(2, 4, 3, padding=1)
        self.last = nn.Sequential(nn.Conv2d(4, 2, 3, padding=1, groups=2), nn.BatchNorm2d(2), nn.ReLU(inplace=True))

    def features(self, x):
        return F.max_pool2d(self.last(self.first(x)), (4, 1)).flatten(1)


class Tokens(Plain):
    """An in-place change of a view, attention, dropout and a broadcast."""

    shape = (2, 4, 6)

    def features(self, x):
        h = F.dropout(self.last(self.first(x)).relu_(), 0.2)
        return F.scaled_dot_product_attention(*[h[:, None]] * 3)[:, 0] + h.mean(1, keepdim=True)


class Recurrent(Plain):
    shape = (3, 4, 6)

    def __init__(self):
        super().__init__()
        self.last = nn.LSTM(6, 6)

    def features(self, x):
        return self.last(self.first(x))[0]


class Halves(torch.autograd.Function):
    @staticmethod
    def forward(ctx, label, x, constant):
        ctx.save_for_backward(x)
        return x.sin(), label, x.exp()

    @staticmethod
    def backward(ctx, sine, _, exponential):
        (x,) = ctx.saved_tensors
        return None, sine * x.cos() + exponential * x.exp(), None


class Custom(Plain):
    def features(self, x):
        return Halves.apply("label", super().features(x), x)[::2]

    def head(self, task, features):
        return super().head(task, features[task > 0])


class Checkpointed(Tied):
    """`places` are checkpointed, with `reentrant`; None is no checkpoint at all."""

    def __init__(self, places=(), reentrant=None):
        super().__init__()
        self.places, self.reentrant = places, reentrant
        self.norm = nn.BatchNorm1d(6)

    def run(self, place, function, *args):
        return checkpoint(function, *args, use_reentrant=self.reentrant) if place in self.places else function(*args)

    def features(self, x):
        def rest(h, scale):
            h = self.run("shared", lambda h: F.dropout(self.last(h).tanh(), 0.2), h)
            return self.run("after", lambda h: (self.norm(h).sin() * scale, h), h)

        h = self.run("before", lambda h: self.last(h).tanh(), self.first(x))
        return self.run("around", rest, h, 2.0)

    def head(self, task, features):
        return self.run("heads", lambda h: Tied.head(self, task, h), features[task == 0])


WITH_HEADS = [Plain, Skip, Tied, Tree, Conv, Tokens, Recurrent, Custom]
NETS = [*WITH_HEADS, Dependent, Fused]


def twins(kind, *args, **options):
    """Two copies of a model, and an input."""
    torch.manual_seed(0)
    model, reference = kind(*args, **options).double(), kind(*args, **options).double()
    reference.load_state_dict(model.state_dict())
    return model, reference, torch.randn(kind.shape, dtype=torch.float64)


def seeded(function, *args, seed=1):
    torch.manual_seed(seed)
    return function(*args)


def step(route, gradnorm, model, x, **options):
    """One backward by either entry point."""
    if route == "backward":
        return gradnorm.backward(model(x), **options)
    return gradnorm.backward_heads(model.features(x), model.heads, **options)


def weighted_sum(weights, losses):
    return sum(weight * loss for weight, loss in zip(weights, losses, strict=True) if loss is not None)
