"""torch.distributed.pipelining and RPC as two-process peers. Run as a program, this is the second process."""

import contextlib
import functools
import os
import subprocess
import sys
import tempfile
import warnings
from collections import OrderedDict

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import autograd, pipelining, rpc
from torch.distributed.optim import DistributedOptimizer
from torch.nn import functional as F

from splitlab.course.models import cnn

RATE = 0.01
warnings.simplefilter("ignore")


def case(name):
    """A model of the children `front` and `back`, and a batch. Both processes build the same."""
    torch.manual_seed(0)

    def wide(layers, *last):
        return nn.Sequential(*(part for _ in range(layers) for part in (nn.Linear(512, 512), nn.ReLU())), *last)

    front, back, x, y = {
        "toy": lambda: (
            nn.Sequential(nn.Linear(4, 3), nn.Tanh()),
            nn.Linear(3, 1),
            torch.rand(16, 4),
            torch.rand(16, 1),
        ),
        "mlp": lambda: (wide(3), wide(2, nn.Linear(512, 512)), torch.rand(1024, 512), torch.rand(1024, 512)),
        "cnn": lambda: (cnn()[:1], cnn()[1:], torch.randn(256, 1, 40), torch.rand(256, 10)),
    }[name]()
    return nn.Sequential(OrderedDict(front=front, back=back)), x, y


def step_by_hand(name):
    """The least that two processes can do: one send each way, of a shape known beforehand, and no checks."""
    model, x, y = case(name)
    rank, buffer = dist.get_rank(), model.front(x).detach()
    optimizer = torch.optim.SGD(model[rank].parameters(), lr=RATE)

    def step():
        if rank == 0:
            dist.send((h := model.front(x)).detach(), 1)
            dist.recv(buffer, 1)
            h.backward(buffer)
        else:
            dist.recv(buffer, 0)
            F.mse_loss(model.back(h := buffer.detach().requires_grad_()), y).backward()
            dist.send(h.grad, 0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def pipeline_step(name, schedule, microbatches):
    if schedule == "hand":
        return step_by_hand(name)
    model, x, y = case(name)
    rank = dist.get_rank()
    stage = pipelining.PipelineStage(model[rank], rank, 2, torch.device("cpu"))
    runner = getattr(pipelining, f"Schedule{schedule}")(stage, int(microbatches), loss_fn=F.mse_loss)
    optimizer = torch.optim.SGD(model[rank].parameters(), lr=RATE)

    def step():
        runner.step(x) if rank == 0 else runner.step(target=y)
        optimizer.step()
        optimizer.zero_grad()

    return step


def remote_parameters(module):
    return [rpc.RRef(parameter) for parameter in module.local_value().parameters()]


def remote_forward(module, h):
    return module.local_value()(h)


def remote_back(name):
    return case(name)[0].back


def rpc_step(name):
    model, x, y = case(name)
    back = rpc.remote("second", remote_back, (name,))
    parameters = [*map(rpc.RRef, model.front.parameters()), *rpc.rpc_sync("second", remote_parameters, (back,))]
    optimizer = DistributedOptimizer(torch.optim.SGD, parameters, lr=RATE)

    def step():
        with autograd.context() as context:
            autograd.backward(context, [F.mse_loss(rpc.rpc_sync("second", remote_forward, (back, model.front(x))), y)])
            optimizer.step(context)

    return step


def join_rpc(rank, folder):
    options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{folder}/rpc")
    rpc.init_rpc(["first", "second"][rank], rank=rank, world_size=2, rpc_backend_options=options)


class Second:
    def __init__(self, process, folder):
        self.tell = functools.partial(print, file=process.stdin, flush=True)
        self.folder = folder

    def pipeline(self, *setup, steps):
        """A callable that runs `steps` steps of (case, schedule, micro-batches)."""
        step = pipeline_step(*setup)

        def run():
            self.tell(steps, *setup)
            for _ in range(steps):
                step()

        return run

    @contextlib.contextmanager
    def rpc(self):
        """RPC's threads poll all the time, which slows everything else, so it runs only while it is raced."""
        self.tell("rpc")
        join_rpc(0, self.folder)
        yield
        rpc.shutdown()


@contextlib.contextmanager
def second_process(inside=(), interface="lo"):
    os.environ.update(GLOO_SOCKET_IFNAME=interface, TP_SOCKET_IFNAME=interface, OMP_NUM_THREADS="1")
    with tempfile.TemporaryDirectory() as folder:
        command = [*inside, sys.executable, "-W", "ignore", "-m", "benchmarks.split_peers", folder]
        with subprocess.Popen(command, stdin=subprocess.PIPE, text=True) as process:
            dist.init_process_group("gloo", init_method=f"file://{folder}/gloo", rank=0, world_size=2)
            yield Second(process, folder)


def serve(folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/gloo", rank=1, world_size=2)
    make = functools.cache(pipeline_step)
    for line in sys.stdin:
        steps, *setup = line.split()
        if steps == "rpc":
            join_rpc(1, folder)
            rpc.shutdown()  # Serves until the first process shuts down too.
        else:
            for _ in range(int(steps)):
                make(*setup)()


if __name__ == "__main__":
    serve(*sys.argv[1:])
