"""diagnose only watches."""

import copy
import gc
import io
import random
import subprocess
import sys
import threading
import tracemalloc
import weakref
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import checkpoint

import splitlab as sl
from splitlab.course.models import ResNet18
from splitlab.doctor.rules import RULES
from tests import architectures
from tests.oracle import assert_same_state
from tests.torchscript import needs_torchscript


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Dropout(0.1), nn.Linear(8, 2))


def train(model, loss_of=lambda model: model(torch.randn(6, 4)).square().mean(), steps=3):
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()


def assert_trains_the_same(model, *how):
    reference = copy.deepcopy(model)
    torch.manual_seed(1)
    train(reference, *how)
    stream, python_stream = torch.get_rng_state(), random.getstate()
    torch.manual_seed(1)
    with sl.diagnose() as report:
        train(model, *how)
    assert_same_state(model, reference)
    assert torch.equal(torch.get_rng_state(), stream) and random.getstate() == python_stream
    assert not report.findings
    return report


def patchable():
    owners = [nn.Module, nn.Parameter, torch.Tensor, torch.optim.Optimizer, torch.inference_mode, torch.overrides]
    hooks = sys.modules["torch.optim.optimizer"]
    return (
        [dict(vars(owner)) for owner in [*owners, type(torch.autograd.Variable)]],
        len(hooks._global_optimizer_pre_hooks) + len(hooks._global_optimizer_post_hooks),
        torch.overrides.has_torch_function((torch.ones(1),)),
        sys.gettrace(),
    )


@pytest.mark.parametrize(
    ("build", "loss_of"),
    [
        (lambda: ResNet18(width=4), lambda model: model(torch.randn(4, 3, 32, 32)).square().mean()),
        (architectures.gpt2, lambda model: model(ids := torch.randint(101, (2, 8)), labels=ids).loss),
        (architectures.bert, lambda model: model(torch.randint(101, (2, 8)), labels=torch.tensor([0, 2])).loss),
        (architectures.vit, lambda model: model(torch.randn(2, 3, 16, 16), labels=torch.tensor([0, 2])).loss),
    ],
    ids=["resnet", "gpt2", "bert", "vit"],
)
def test_real_models_train_bit_for_bit(build, loss_of):
    assert not assert_trains_the_same(build(), loss_of).unseen


@pytest.mark.parametrize("outer", [nullcontext, sl.record])
@pytest.mark.parametrize("inner", [nullcontext, sl.record])
def test_a_frozen_transformer_keeps_its_fused_kernel(outer, inner):
    teacher = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval()
    x, padding = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [3]])
    with torch.no_grad():
        expected = teacher(x, src_key_padding_mask=padding)
        with outer(teacher), sl.diagnose() as report, inner(teacher):
            actual = teacher(x, src_key_padding_mask=padding)
    assert torch.equal(actual, expected) and not report.unseen


def test_a_selective_checkpoint_recomputes_undisturbed():
    def contexts():
        return checkpoint.create_selective_checkpoint_contexts([torch.ops.aten.sum.default])

    def loss_of(model):
        def part(x):
            return model(x).exp().sum().square()

        return checkpoint.checkpoint(part, torch.randn(6, 4), use_reentrant=False, context_fn=contexts)

    assert_trains_the_same(mlp(), loss_of)


@pytest.mark.parametrize("seed", range(12))
def test_random_healthy_graphs_give_no_finding(seed):
    pieces = [
        torch.tanh,
        F.gelu,
        lambda h: h.softmax(-1),
        lambda h: h + (h.round() - h).detach(),
        lambda h: h * (h > -1),
        lambda h: h / h.detach().abs().max().item(),
        lambda h: h.clone().mul_(2),
        lambda h: F.layer_norm(h, (4,)),
        lambda h: h - h.mean(0).data,
        lambda h: torch.cat(h.chunk(2, 1)[::-1], 1),
    ]
    chosen = random.Random(seed).choices(pieces, k=5)

    def loss_of(layers):
        h = torch.randn(6, 4)
        for layer, piece in zip(layers, chosen, strict=True):
            h = piece(layer(h)) + h
        return h.square().mean()

    assert not assert_trains_the_same(nn.ModuleList(nn.Linear(4, 4) for _ in chosen), loss_of).unseen


@pytest.mark.parametrize("fails", [False, True])
def test_nothing_is_left_patched(fails):
    train(mlp(), steps=1)  # An optimizer's first use loads the compiler, which has patches of its own.
    before, kept = patchable(), []

    def loss_of(model):
        kept.append(model(torch.randn(6, 4)).sum())
        return kept[-1] * (1 / (3 - len(kept)) if fails else 1)

    with pytest.raises(ZeroDivisionError) if fails else torch.enable_grad(), sl.diagnose():
        train(mlp(), loss_of)
    assert patchable() == before


def test_a_step_that_raises_leaves_it_watching():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with sl.diagnose() as report:
        with pytest.raises(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)
        for _ in range(3):
            model(torch.randn(6, 4)).sum().backward()
            optimizer.step()
    assert [finding.kind for finding in report.findings] == ["never-cleared"]


def test_a_loop_that_catches_a_failed_step_has_every_backward_seen():
    class Failing(torch.optim.SGD):
        def step(self):
            raise MemoryError

    model = mlp()
    optimizer = Failing(model.parameters(), lr=0.1)
    with sl.diagnose() as report:
        for _ in range(4):
            model(torch.randn(6, 4)).sum().backward()
            with pytest.raises(MemoryError):
                optimizer.step()
    assert "4 backward passes" in str(report)


def test_no_graph_or_model_is_kept_alive_even_without_the_collector():
    class Witness:
        pass

    witnesses, alive = [], []

    def loss_of(model):
        alive.append(sum(witness() is not None for witness in witnesses))
        hidden = model[0](torch.randn(6, 4))
        hidden.grad_fn.metadata["witness"] = witness = Witness()
        witnesses.append(weakref.ref(witness))
        return model[1:](hidden).exp().mean() + hidden.detach().std()

    gc.disable()
    try:
        with sl.diagnose():
            model = mlp()
            train(model, loss_of, steps=6)
            weight = weakref.ref(model[0].weight)
            del model
            assert alive == [0] * 6 and weight() is None
    finally:
        gc.enable()


def test_memory_is_bounded_over_ten_thousand_steps():
    weight = nn.Parameter(torch.ones(3))
    optimizer = torch.optim.SGD([weight], lr=1e-3)

    def steps(count):
        for _ in range(count):
            x = torch.randn(3, requires_grad=True)
            loss = (weight * x).exp().sum()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            loss.item()

    def traced():
        gc.collect()
        sys._clear_type_cache()  # It holds up to 4,096 of the attribute names that torch's C++ makes.
        return tracemalloc.get_traced_memory()[0]

    with sl.diagnose() as report:
        tracemalloc.start()
        steps(1_000)
        early = traced()
        steps(9_000)
        late = traced()
        tracemalloc.stop()
    assert late - early < 9_000  # Less than a byte a step.
    assert (report.backwards, report.updates, report.findings) == (10_000, 10_000, [])


def test_a_very_deep_graph_is_freed_without_a_crash():
    program = """
import torch, splitlab as sl
with sl.diagnose():
    total = w = torch.ones(2, requires_grad=True)
    for _ in range(100_000):
        total = total + w
    del total
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_a_model_saved_inside_the_block_holds_nothing_of_it():
    file = io.BytesIO()
    with sl.diagnose():
        train(model := mlp())
        torch.save([model, model(torch.ones(4)).detach()], file)
    assert b"splitlab" not in file.getvalue()


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_compiled_code_is_named_and_trains_the_same(backend):
    def forward(model, x):
        hidden = model[0](x)
        if hidden.sum().item() > 1e9:  # A graph break.
            hidden = -hidden
        return model[1](hidden.tanh()).square().mean()

    torch.compiler.reset()
    compiled = torch.compile(forward, backend=backend)
    model = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 1)])
    report = assert_trains_the_same(model, lambda model: compiled(model, torch.randn(6, 4)))
    assert report.unseen and all("compiled" in place.message for place in report.unseen)
    assert {place.file for place in report.unseen} == {__file__}


def test_a_whole_graph_compiled_before_the_compiler_was_imported_is_named(tmp_path):
    (script := tmp_path / "train.py").write_text(
        "import torch; w = torch.ones(2, requires_grad=True)\n"
        "torch.compile(lambda w: w.exp().sum(), backend='eager')(w).backward()"
    )
    shown = subprocess.check_output([sys.executable, "-m", "splitlab", "diagnose", script], text=True)
    assert f"Not seen: {script}:2" in shown and "This runs compiled code." in shown


def test_a_fault_outside_a_compiled_model_is_still_found():
    torch.compiler.reset()
    model = torch.compile(mlp(), backend="aot_eager", fullgraph=True)
    with sl.diagnose() as report:
        train(model, lambda model: model(torch.randn(6, 4)).detach().requires_grad_().sum())
    assert [(finding.kind, len(finding.parameters)) for finding in report.findings] == [("cut-graph", 4)]


def test_another_thread_is_left_alone_and_the_report_says_so():
    with sl.diagnose() as report:
        thread = threading.Thread(target=train, args=(mlp(),))
        thread.start()
        thread.join()
    assert "no backward pass ran on this thread" in str(report)


def test_a_rule_that_fails_is_reported_and_the_loop_goes_on(monkeypatch):
    monkeypatch.setattr(RULES[1], "on_backward", lambda *_: 1 / 0)
    (place,) = assert_trains_the_same(mlp()).unseen
    assert "ZeroDivisionError" in place.message


def test_a_second_block_is_refused_and_the_first_goes_on():
    with sl.diagnose() as report:
        with pytest.raises(sl.SplitlabError, match="already watching"), sl.diagnose():
            pass
        train(mlp())
    assert report.updates == 3


def test_a_nan_is_found_on_each_device(device):
    with sl.diagnose() as report:
        train(mlp().to(device), lambda model: (0 * model(torch.randn(6, 4, device=device))).sqrt().sum())
    assert [(finding.kind, "`sqrt`" in finding.message) for finding in report.findings] == [("non-finite", True)]


def test_the_meta_device_has_no_numbers_to_read():
    with sl.diagnose() as report, torch.device("meta"):
        mlp()(torch.randn(6, 4)).exp().sum().backward()
    assert (report.findings, report.unseen) == ([], [])


def train_with_a_compiled_step(kind, clears):
    torch.compiler.reset()
    model = mlp()
    optimizer = kind(model.parameters())
    step = torch.compile(lambda: optimizer.step(), backend="eager")
    with sl.diagnose() as report:
        for _ in range(3):
            if clears:
                optimizer.zero_grad()
            model(torch.randn(6, 4)).sum().backward()
            step()
    return report


@pytest.mark.parametrize(("clears", "kinds"), [(True, []), (False, ["never-cleared"])])
def test_a_compiled_optimizer_step_is_seen(clears, kinds):
    report = train_with_a_compiled_step(torch.optim.Adam, clears)
    assert (report.updates, [finding.kind for finding in report.findings]) == (3, kinds)


def test_a_step_whose_hooks_may_be_compiled_away_neither_raises_an_alarm_nor_hides_a_fault():
    assert not train_with_a_compiled_step(torch.optim.Adafactor, clears=True).findings
    report = train_with_a_compiled_step(torch.optim.Adafactor, clears=False)
    # Which of the two depends on the versions of Python and torch.
    said = [finding.kind for finding in report.findings] or [place.message[:24] for place in report.unseen]
    assert said in (["never-cleared"], ["This runs compiled code."])


@needs_torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_attention_can_be_scripted_inside_the_block():
    layer, x = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0), torch.randn(2, 3, 8)
    with sl.diagnose():
        scripted = torch.jit.script(layer)
    torch.testing.assert_close(scripted(x), layer(x))


def test_a_debuggers_tracing_is_left_in_place_and_the_growth_is_still_found():
    def debugger(*_):
        return None

    kept, before = [], sys.gettrace()

    def loss_of(model):
        loss = model(torch.randn(6, 4)).sum()
        kept.append(loss)
        return loss

    sys.settrace(debugger)
    try:
        with sl.diagnose() as report:
            train(mlp(), loss_of, steps=5)
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(before)
    assert [(finding.kind, finding.source[:6]) for finding in report.findings] == [("growing-graph", "loss =")]
