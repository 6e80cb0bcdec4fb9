"""One of two DistributedDataParallel ranks: python -m tests.multitask.ranks RANK FOLDER"""

import contextlib
import datetime
import gc
import math
import os
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import splitlab as sl
from tests.multitask.nets import Checkpointed, Plain, Skip, twins

STEPS = 6
CASES = {
    "plain": {},
    "accumulating": {},
    "unlabelled": {"find_unused_parameters": True},
    "reentrant": {"static_graph": True},
    "as a loss": {},
    "zero": {},
    "heads": {},
    "overflow": {},
}


def build(case):
    model = twins(Checkpointed, ["shared"], True)[0].eval() if case == "reentrant" else twins(Skip)[0]
    shared = model.last.weight if case == "zero" else model.shared  # Only one rank's inner optimizer holds it.
    return model, sl.GradNorm(shared), torch.optim.SGD(model.parameters(), lr=0.01)


def half(number, rank):
    torch.manual_seed(2 * number + rank)
    return torch.randn(4, 6, dtype=torch.float64)


def named(case, losses, number, rank):
    losses = dict(zip("abc", losses, strict=True))
    if case == "unlabelled" and rank == 0:
        del losses["a"]
    if case == "overflow" and (number, rank) == (STEPS - 1, 1):
        losses["b"] = losses["b"] + math.inf
    return dict(reversed(losses.items())) if rank else losses


def train(case, rank):
    model, gradnorm, optimizer = build(case)
    if case == "heads":
        model.forward = model.features
    wrapped = DistributedDataParallel(model, **CASES[case])
    if case == "zero":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.01)
    for number in range(STEPS):
        optimizer.zero_grad()
        if case == "zero":  # With a closure, as under Lightning.
            optimizer.step(lambda n=number: gradnorm(named(case, wrapped(half(n, rank)), n, rank)).backward())
            continue
        parts = half(number, rank).chunk(2 if case in ("accumulating", "as a loss") else 1)
        for part in parts:
            last = part is parts[-1]
            with contextlib.nullcontext() if last else wrapped.no_sync():
                if case == "heads":
                    gradnorm.backward_heads(wrapped(part), named(case, model.heads, number, rank))
                elif case == "as a loss":
                    (gradnorm(named(case, [loss / 2 for loss in wrapped(part)], number, rank))).backward()
                else:
                    losses = [loss / len(parts) for loss in wrapped(part)]
                    gradnorm.backward(named(case, losses, number, rank), update=last)
        optimizer.step()
    return {"weights": gradnorm.weights, "model": model.state_dict(), "norms": gradnorm.history[-1].norms}


def outcome(case, rank):
    """The norms of one step, or the refusal."""
    model = twins(Plain)[0]
    if case == "sharded":
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    elif rank and case != "half loaded":
        torch.nn.init.normal_(model.last.weight)
    try:
        group = {"alone": False, "named": dist.group.WORLD}.get(case)
        gradnorm = sl.GradNorm(model.last, weights=[1, 1, 1] if case == "half loaded" else None, group=group)
        if case == "half loaded" and rank == 0:
            gradnorm.load_state_dict(sl.GradNorm(model.last, weights=[1, 2, 3]).state_dict())
        gradnorm.backward(model(half(0, rank)))
    except sl.SplitlabError as refusal:
        return str(refusal)
    return gradnorm.history[0].norms


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    warnings.simplefilter("ignore")
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=datetime.timedelta(seconds=60))
    results = {case: train(case, rank) for case in CASES}
    results |= {case: outcome(case, rank) for case in ("different", "alone", "named", "sharded", "half loaded")}
    torch.save(results, folder / f"{rank}.pt")
    gc.collect()  # While a wrapper holds the group, its threads outlive the next line and race with the exit.
    dist.destroy_process_group()
