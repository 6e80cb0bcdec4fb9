"""The bridge on two and three ranks. Each scenario runs on every rank, beside an unsplit twin of the model."""

import copy
import json
import os
import pickle
import socket
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import splitlab as sl
from splitlab.course.models import ResNet18
from splitlab.split.distributed import Pipeline
from splitlab.staging.joined_loss import JoinedLoss
from tests import architectures
from tests.oracle import assert_same, assert_same_state
from tests.staging.test_python import net
from tests.staging.zoo import UNet, text

ROOT = Path(__file__).parents[2]


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace=True), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3))


def batch(rows):
    return torch.randn(rows, 4), torch.randint(3, (rows,))


def assert_like_unsplit(model, at, loss, batches, microbatches=1, device="cpu"):
    """Gradients accumulate over `batches`. Only the first rank is given inputs, and only the last targets."""
    twin, first, last = copy.deepcopy(model), dist.get_rank() == 0, dist.get_rank() == dist.get_world_size() - 1
    pipeline = Pipeline(model, at, batches[0][0] if first else None, loss, microbatches, device=device)
    own = set(pipeline.stage.parameters())
    for x, y in batches:
        expected = loss(twin(**x) if isinstance(x, dict) else twin(x), y)
        (expected / 2).backward()
        torch.testing.assert_close(pipeline.backward(x if first else None, y if last else None, 0.5), expected.detach())
        grads = {name: p.grad for name, p in model.named_parameters() if p in own}
        assert grads
        assert_same(grads, {name: twin.get_parameter(name).grad for name in grads}, 1e-5)
    return pipeline, twin


def any_loss_is_exact_with_a_smaller_last_batch():
    losses = [
        lambda out, y: F.cross_entropy(out, y, reduction="sum"),
        lambda out, y: F.cross_entropy(out, y, torch.tensor([1.0, 5.0, 0.5]), ignore_index=2),
        lambda out, y: (out @ out.T).logsumexp(1).mean(),
    ]
    for loss in losses:
        assert_like_unsplit(mlp(), "0", loss, [batch(rows) for rows in (8, 8, 7, 3, 400)], microbatches=4)


def evaluation_returns_as_many_rows_as_it_is_given():
    pipeline, twin = assert_like_unsplit(mlp(), "2", F.cross_entropy, [batch(16)], microbatches=4)
    for rows in 16, 8, 1, 300:
        x, _ = batch(rows)
        torch.testing.assert_close(pipeline(x), twin(x) if pipeline.rank else None)


def tied_weights_train_clip_and_come_home():
    def loss(output, ids):
        caches.append(output.past_key_values is not None)
        return F.cross_entropy(output.logits.transpose(1, 2), ids)

    caches = []
    model = architectures.gpt2(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    at = ["transformer.h.0", "transformer.h.1"][: dist.get_world_size() - 1]
    batches = [(x, x.pop("labels")) for x in (text(4, 6), text(5, 9), text(4, 4))]
    pipeline, twin = assert_like_unsplit(model, at, loss, batches, microbatches=2)
    assert sum(caches) == len(batches)  # Only the twin fills one.
    torch.testing.assert_close(pipeline.clip_grad_norm_(0.1), nn.utils.clip_grad_norm_(twin.parameters(), 0.1))
    for module in pipeline.stage, twin:
        torch.optim.SGD(module.parameters(), lr=1.0).step()
    pipeline.sync()
    assert_same_state(model, twin, 1e-5)


def the_models_own_loss_works_only_in_one_piece():
    model = architectures.gpt2(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    pipeline, _ = assert_like_unsplit(model, "transformer.h.1", lambda out, _: out.loss, [(text(4, 5), None)])
    pipeline.microbatches = 2
    with pytest.raises(sl.SplitlabError, match="labels="):
        pipeline.backward(text(4, 5))


def batchnorm_and_skips_work_only_in_one_piece():
    for model, at in (UNet(), "bottom"), (ResNet18(width=4), "layer2.0.bn1"):
        batches = [(torch.randn(rows, 3, 32, 32), None) for rows in (4, 3)]
        pipeline, twin = assert_like_unsplit(model, at, lambda out, _: out.square().mean(), batches)
        pipeline.sync()
        assert_same_state(model, twin, 1e-5)
        pipeline.microbatches = 2
        with pytest.raises(sl.SplitlabError, match="BatchNorm"):
            pipeline.backward(*batches[0])


def a_frozen_front_and_autocast_work():
    model = mlp()
    model[0].requires_grad_(False)
    with torch.autocast("cpu", torch.bfloat16):
        assert_like_unsplit(model, "1", F.cross_entropy, [batch(6)])


def an_error_on_one_rank_is_raised_on_all_and_training_goes_on():
    model, (x, y) = mlp(), batch(8)
    at = ["0", "2"][: dist.get_world_size() - 1]
    pipeline, twin = assert_like_unsplit(model, at, F.cross_entropy, [(x, y)], microbatches=2)
    for bad, message in ((x[:, :3], y), "shapes"), ((x, y[:5]), "batch_size"), ((None, y), "got None"):
        with pytest.raises((RuntimeError, ValueError, TypeError), match=message):
            pipeline.backward(*bad)
    torch.testing.assert_close(pipeline.backward(x, y), F.cross_entropy(twin(x), y).detach())


def what_two_ranks_would_both_need_is_refused():
    model, norm = mlp(), nn.BatchNorm1d(4)
    pipeline = Pipeline(model, "1", None, lambda out, y: out.sum() + model[0].weight.sum())
    with pytest.raises(sl.SplitlabError, match=r"the loss uses 0\.weight"):
        pipeline.backward(*batch(4))
    pipeline = Pipeline(nn.Sequential(norm, nn.Linear(4, 4), norm), "1", None, F.cross_entropy)
    with pytest.raises(sl.SplitlabError, match=r"forward changes 0\.num_batches_tracked"):
        pipeline.backward(*batch(4))
    with pytest.raises(ValueError, match="3 stages for 2 ranks"):
        Pipeline(mlp(), ["0", "2"], None, F.cross_entropy)


def a_gradient_hook_is_exact_or_refused_whichever_rank_has_it():
    def hooked(model, name, rank=1):
        if dist.get_rank() == rank:
            model.get_parameter(name).register_hook(torch.sign)
        return model

    for rank in 0, 1:
        model = mlp()
        model[4] = model[2]
        pipeline = Pipeline(hooked(model, "2.weight", rank), "3", None, F.cross_entropy)
        with pytest.raises(sl.SplitlabError, match=r"hook on 2\.weight would see each rank's share"):
            pipeline.backward(*batch(4))

    model, twin, (x, y) = hooked(mlp(), "4.weight"), hooked(mlp(), "4.weight"), batch(4)
    twin.load_state_dict(model.state_dict())
    pipeline = Pipeline(model, "1", None, F.cross_entropy, microbatches=2)
    with pytest.raises(sl.SplitlabError, match="each micro-batch's share"):
        pipeline.backward(x, y)
    pipeline.microbatches, pipeline.loss = 1, lambda out, y: out.sum() + model[4].weight.sum()
    with pytest.raises(sl.SplitlabError, match="the loss's and the model's shares"):
        pipeline.backward(x, y)
    pipeline.loss = F.cross_entropy
    pipeline.backward(x, y)
    F.cross_entropy(twin(x), y).backward()
    for name, parameter in pipeline.stage.named_parameters():
        assert torch.equal(parameter.grad, twin.get_parameter(name).grad)


def batchnorm_that_only_a_later_rank_trains_is_refused_with_micro_batches():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval()
    pipeline = Pipeline(model, "0", None, F.cross_entropy, microbatches=2)
    pipeline.stage.train()
    with pytest.raises(sl.SplitlabError, match="BatchNorm"):
        pipeline.backward(*batch(4))


def a_path_that_training_opens_needs_no_second_call():
    def forward(self, x):
        self.calls += 1
        h = self.norm(self.a(x.mul_(2)))
        out = self.c(self.b(h))
        return out + h * self.calls if out.abs().max() > 50 else out

    model, (x, y) = net(forward, norm=nn.BatchNorm1d(4), calls=0), batch(4)
    twin, pipeline = copy.deepcopy(model), Pipeline(model, "b", x, F.cross_entropy)
    for grown in [twin, model] if pipeline.rank else [twin]:
        grown.c.weight.data *= 1e3
    expected = F.cross_entropy(twin(x.clone()), y)
    expected.backward()
    assert torch.equal(pipeline.backward(x, y), expected)
    for name, parameter in pipeline.stage.named_parameters():
        torch.testing.assert_close(parameter.grad, twin.get_parameter(name).grad)
    pipeline.sync()
    assert_same_state(model, twin)
    assert pipeline.rank or model.calls == 1


def a_path_that_ties_a_weight_is_refused_every_time():
    def forward(self, x):
        out = self.c(self.b(self.a(x)))
        return out * self.a.bias if out.abs().max() > 50 else out

    model, (x, y) = net(forward), batch(4)
    pipeline = Pipeline(model, "b", x, F.cross_entropy)
    for _ in range(2):
        with pytest.raises(sl.SplitlabError, match="that input as its example"):
            pipeline.backward(x * 1e4, y)
    assert_like_unsplit(model, "b", F.cross_entropy, [(x * 1e4, y), (x, y)])


def a_local_function_and_a_transposed_tensor_are_no_obstacle():
    class Activated(nn.Linear):
        def forward(self, x, act):
            return act(super().forward(x)).T

    def forward(self, x):
        return self.c(self.b(x, lambda h: h.tanh()).T.view(-1).view(-1, 4))

    assert_like_unsplit(net(forward, b=Activated(4, 4)), "b", F.cross_entropy, [batch(3)])


def an_output_that_cannot_be_sent_is_an_error_on_all_ranks():
    model, (x, y) = mlp(), batch(4)
    pipeline, twin = assert_like_unsplit(model, "1", F.cross_entropy, [(x, y)], microbatches=1)
    hook = model[1].register_forward_hook(lambda module, args, out: (out, lambda: None))
    with pytest.raises((AttributeError, pickle.PicklingError, sl.SplitlabError), match="local"):
        pipeline.backward(x, y)
    hook.remove()
    torch.testing.assert_close(pipeline.backward(x, y), F.cross_entropy(twin(x), y).detach())


def any_dtype_and_an_empty_tensor_cross():
    class Fork(nn.Linear):
        def forward(self, x):
            h = super().forward(x)
            return {"h": h.bfloat16(), "mask": h > 0, "none": h[:, :0].clone(), "sum": h.sum(), "z": h * 1j}

    class Join(nn.Linear):
        def forward(self, got):
            return super().forward(got["h"].float() * got["mask"] + got["z"].imag) + got["none"].sum() + got["sum"]

    assert_like_unsplit(nn.Sequential(Fork(4, 4), Join(4, 3)), "0", F.cross_entropy, [batch(3), batch(5)])


def stages_run_on_gpus():
    torch.cuda.set_device(dist.get_rank())
    assert_like_unsplit(mlp(), "1", F.cross_entropy, [batch(8), batch(5)], microbatches=2, device=None)


ON_THREE = [tied_weights_train_clip_and_come_home, an_error_on_one_rank_is_raised_on_all_and_training_goes_on]
ON_TWO = [
    *ON_THREE,
    any_loss_is_exact_with_a_smaller_last_batch,
    evaluation_returns_as_many_rows_as_it_is_given,
    the_models_own_loss_works_only_in_one_piece,
    batchnorm_and_skips_work_only_in_one_piece,
    a_frozen_front_and_autocast_work,
    what_two_ranks_would_both_need_is_refused,
    a_gradient_hook_is_exact_or_refused_whichever_rank_has_it,
    batchnorm_that_only_a_later_rank_trains_is_refused_with_micro_batches,
    a_path_that_training_opens_needs_no_second_call,
    a_path_that_ties_a_weight_is_refused_every_time,
    a_local_function_and_a_transposed_tensor_are_no_obstacle,
    an_output_that_cannot_be_sent_is_an_error_on_all_ranks,
    any_dtype_and_an_empty_tensor_cross,
]


def torchrun(ranks, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    loopback = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    options = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, *map(str, arguments)]
    result = subprocess.run(command, env=os.environ | loopback, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr[-5000:]
    return result.stdout


def failures(ranks, backend, scenarios, folder):
    torchrun(ranks, __file__, backend, folder, *(scenario.__name__ for scenario in scenarios))
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]


@pytest.fixture(scope="module")
def on_two(tmp_path_factory):
    return failures(2, "gloo", ON_TWO, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("scenario", ON_TWO)
def test_on_two_ranks(scenario, on_two):
    for rank in on_two:
        assert rank[scenario.__name__] is None, rank[scenario.__name__]


def test_on_three_ranks(tmp_path):
    assert failures(3, "gloo", ON_THREE, tmp_path) == [{scenario.__name__: None for scenario in ON_THREE}] * 3


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_with_nccl(tmp_path):
    assert failures(2, "nccl", [stages_run_on_gpus], tmp_path) == [{"stages_run_on_gpus": None}] * 2


def test_the_example_learns():
    assert "accuracy of the whole model: 100%" in torchrun(2, ROOT / "examples" / "torchrun_pipeline.py")


def test_it_needs_a_process_group():
    with pytest.raises(sl.SplitlabError, match="Start with torchrun"):
        Pipeline(mlp(), "1", None, F.cross_entropy)


if __name__ == "__main__":
    import datetime

    backend, folder, *names = sys.argv[1:]
    dist.init_process_group(backend, timeout=datetime.timedelta(seconds=60))
    found = dict.fromkeys(names)
    for name in names:
        torch.manual_seed(0)
        try:
            globals()[name]()
        except (Exception, pytest.fail.Exception):
            found[name] = traceback.format_exc()
    Path(folder, f"{dist.get_rank()}.json").write_text(json.dumps(found))
    dist.destroy_process_group()


def test_a_loss_that_differentiates_the_model_is_told_why_it_cannot():
    layer = nn.Linear(2, 2)

    def penalty(output, _):
        return torch.autograd.grad(output.sum(), layer.weight, create_graph=True)[0].norm()

    with pytest.raises(RuntimeError, match="starts at the model's output"):
        JoinedLoss(penalty, [layer(torch.ones(1, 2))], None, torch.device("cpu"))
