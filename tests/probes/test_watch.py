import copy
import functools
import gc
import pickle
import weakref
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import functional as autograd
from torch.utils.checkpoint import checkpoint

import splitlab as sl
from splitlab.core.unwatched import unwatched
from splitlab.course.models import ResNet18
from tests.architectures import gpt2
from tests.oracle import assert_same, assert_same_grads, grads


def by_hand(layers, x):
    """Each layer's output gradient, with a copy between the layers so that nothing is overwritten."""
    outputs = []
    for layer in layers:
        outputs.append(x := layer(x.clone()))
        x.retain_grad()
    x.square().sum().backward()
    return [output.grad for output in outputs]


@pytest.mark.parametrize("shape", [(5, 4), (5, 3, 4), (2, 5, 3, 4)])
@pytest.mark.parametrize("seed", range(4))
def test_each_output_gets_its_own_gradient_around_in_place_layers(shape, seed, device):
    torch.manual_seed(seed)
    kinds = [nn.Tanh, nn.Identity, lambda: nn.Flatten(0, -2), lambda: nn.LayerNorm(4)]
    layers = []
    for pick in torch.randint(4, (3,)).tolist():
        layers += [kinds[pick](), nn.Linear(4, 4), nn.ReLU(inplace=True)]
    model = nn.Sequential(nn.Linear(4, 4), *layers).to(device)
    reference, x = copy.deepcopy(model), torch.randn(shape, device=device)
    with sl.watch(model) as seen:
        model(x).square().sum().backward()
    for index, expected in enumerate(by_hand(reference, x)):
        torch.testing.assert_close(seen[str(index)], expected)
    assert_same({name: seen[name] for name in grads(model)}, grads(reference), 1e-6)


def test_a_slice_that_is_later_changed_in_place():
    w = torch.randn(3, 4, requires_grad=True)
    part = w.t().exp().add(-1)[1:, ::2]
    before = part.detach().clone()
    with sl.watch(part=part) as seen:
        (3 * part.relu_()).sum().backward()
    assert torch.equal(seen["part"], 3.0 * (before > 0))


def test_it_changes_no_gradient_of_resnet_and_numbers_a_module_called_twice():
    model, x = ResNet18(width=4), torch.randn(2, 3, 32, 32)
    reference = copy.deepcopy(model)
    with sl.watch(model) as seen:
        model(x).sum().backward()
    reference(x).sum().backward()
    assert_same_grads(model, reference)
    assert seen.never_arrived == []
    assert torch.equal(seen["layer1.0.relu#2"], seen["layer1.0"])
    assert not torch.equal(seen["layer1.0.relu"], seen["layer1.0.relu#2"])


def test_tuple_and_dict_outputs():
    lstm, model, ids = nn.LSTM(3, 4), gpt2(), torch.randint(101, (2, 5))
    with sl.watch(lstm=lstm, gpt=model) as seen:
        _, (h, _) = lstm(torch.randn(5, 2, 3))
        (h.sum() + model(ids, labels=ids).loss).backward()
    assert torch.equal(seen["lstm[1][0]"], torch.ones(1, 2, 4))
    assert seen["lstm[1][1]"] is None
    assert seen["gpt['loss']"] == 1
    assert torch.equal(seen["gpt.transformer.wte.weight"], model.lm_head.weight.grad)


def test_with_only_backward_in_the_block_it_has_tensors_and_parameters_and_says_so():
    model = nn.ModuleDict({"h": nn.Linear(2, 2)})
    h = model.h(torch.ones(1, 2))
    loss = (2 * h).sum()
    with sl.watch(model, h=h) as seen:
        loss.backward()
    assert list(seen) == ["h", "h.weight", "h.bias"]
    assert seen["h"].tolist() == [[2, 2]]
    assert "run the forward pass inside the block" in str(seen)
    with pytest.raises(KeyError, match=r"Did you mean 'h\.bias'"):
        seen["h.bais"]


@pytest.mark.parametrize("reentrant", [False, True])
def test_through_a_checkpoint(reentrant):
    tanh = nn.Tanh()
    model = nn.Sequential(nn.Linear(3, 3), tanh, nn.Linear(3, 3), tanh)
    x = torch.randn(2, 3, requires_grad=True)
    expected = by_hand(model, x)
    with sl.watch(model) as seen:
        for _ in range(2):
            checkpoint(model, x, use_reentrant=reentrant).square().sum().backward()
    assert all(map(torch.equal, [seen[name] for name in ("0", "1", "2", "1#2")], expected))
    assert "1#3" not in seen


@pytest.mark.parametrize("set_to_none", [True, False])
def test_in_a_loop_it_shows_the_latest_step(set_to_none):
    model = nn.Sequential(nn.Linear(2, 2))
    with sl.watch(model) as seen:
        for step in range(1, 5):
            with torch.no_grad():
                model(torch.ones(7, 2))
            model.zero_grad(set_to_none)
            (step * model(torch.ones(1, 2))).sum().backward()
    assert list(seen) == ["0", "Sequential", "0.weight", "0.bias"]
    assert seen["0"].tolist() == [[4, 4]]
    assert torch.equal(seen["0.bias"], model[0].bias.grad)


def test_two_backwards_add_up_and_later_changes_of_grad_do_not_reach_it():
    w = torch.ones(2, requires_grad=True)
    h = 2 * w
    with sl.watch({"w": w, "h": h}) as seen:
        h.sum().backward(retain_graph=True)
        (3 * h).sum().backward()
    w.grad.zero_()
    assert (seen["h"].tolist(), seen["w"].tolist()) == ([4, 4], [8, 8])


def test_the_figures_and_the_notes():
    w = torch.tensor([0.0, 1.0, 4.0, 0.0], requires_grad=True)
    h, tiny, dead = w * 1, w * 1, w * 1
    root = h.sqrt()
    with sl.watch(root=root, h=h, tiny=tiny, dead=dead, fixed=torch.ones(2)) as seen:
        (root @ torch.tensor([0.0, 2, 2, 1]) + 1e-30 * tiny.sum() + 0 * dead.sum()).backward()
    stats = seen.stats
    assert stats["h"][1:8] == ((4,), 0.5, 1, 0.75, pytest.approx(1.25**0.5), 1, 1)
    assert stats["tiny"].norm == pytest.approx(2e-30, rel=1e-6, abs=0)
    notes = [row.note for row in stats.values()]
    assert notes == ["", "1 NaN, 1 inf", "", "all zero", "never arrived: requires_grad is False"]
    assert seen.first_nonfinite == "h"
    legend = seen.plot().axes[0].get_legend()
    assert [text.get_text() for text in legend.get_texts()] == ["never arrived", "all zero", "NaN or inf"]


def test_sparse_complex_half_and_empty_gradients():
    table = nn.Embedding(5, 2, sparse=True)
    odd = [torch.ones(2, dtype=torch.cfloat), torch.ones(2, dtype=torch.half), torch.ones(0)]
    with sl.watch(table, **{"$x^$": [t.requires_grad_() for t in odd]}) as seen:
        for _ in range(2):
            (table(torch.tensor([1, 1])).sum() + sum(t.abs().sum() for t in odd)).backward()
    assert seen.stats["weight"].max == 4
    assert seen.stats["$x^$[0]"].mean == 2
    assert seen.plot().png()


def test_live_mode_prints_in_the_order_of_arrival_and_needs_no_with(capsys):
    a = torch.ones(2, requires_grad=True) * 2
    b = a * 3
    seen = sl.watch(a=a, b=b, live=True)
    b.sum().backward(retain_graph=True)
    seen.close()
    b.sum().backward()
    assert capsys.readouterr().out.splitlines() == [
        "grad of b (2,): min 1  max 1  mean 1  norm 1.41",
        "grad of a (2,): min 3  max 3  mean 3  norm 4.24",
    ]


def test_after_an_error_no_hook_is_left():
    model = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
    with pytest.raises(KeyError), sl.watch(model) as seen:
        loss = model(torch.ones(1, 3, 2)).sum()
        raise KeyError
    loss.backward()
    assert seen.never_arrived == list(seen)
    assert "backward must run while the watch is open" in str(seen)
    assert not any(module._forward_hooks for module in model.modules())
    assert pickle.loads(pickle.dumps(model))


def test_it_keeps_no_activation_alive():
    model = nn.Linear(2, 2)
    gc.disable()
    try:
        with sl.watch(model):
            storage = weakref.ref(model(torch.ones(1, 3, 2)).untyped_storage())
            assert storage() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [((), {}, "nothing to watch"), ((), {"h": 0.5}, "h is a float"), ((), {"live": torch.ones(1)}, "another name")],
)
def test_bad_arguments(args, kwargs, message):
    with pytest.raises(TypeError, match=message):
        sl.watch(*args, **kwargs)


def test_parameters_that_are_thawed_or_get_their_shape_inside_the_block():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.LazyLinear(2))
    model[:2].requires_grad_(False)
    with sl.watch(model) as seen:
        assert not model[0].weight.requires_grad
        model[0].requires_grad_(True)
        model(torch.randn(4, 3)).sum().backward()
    assert (seen.never_arrived, seen.left_out) == ([], ["1.weight", "1.bias"])
    for name in ("0.weight", "2.weight"):
        assert torch.equal(seen[name], model.get_parameter(name).grad)
    assert seen.stats["2.weight"].shape == (2, 3)


def test_function_transforms_run_as_usual_and_leave_no_false_rows():
    model, x = nn.Sequential(nn.Linear(3, 3), nn.Tanh()), torch.randn(4, 3)
    by_row = torch.vmap(torch.func.grad(lambda row: model(row).sum()))
    with sl.watch(model) as seen:
        found = by_row(x)
        torch.vmap(model)(x).sum().backward()
    assert torch.equal(found, by_row(x))
    assert seen.never_arrived == [] and torch.equal(seen["0.weight"], model[0].weight.grad)


@pytest.mark.parametrize("block", [sl.watch, sl.record])
def test_a_model_that_is_copied_or_saved_inside_the_block_takes_nothing_along(block):
    model, x = nn.Sequential(nn.Linear(3, 3), nn.Tanh()), torch.randn(10_000, 3)
    with block(model):
        model(x).sum().backward()
        twin, stored = copy.deepcopy(model), pickle.dumps(model)
    twin(x).sum().backward()
    assert max(len(stored), len(pickle.dumps(twin))) < 10_000
    assert torch.equal(pickle.loads(stored)(x), model(x))


@pytest.mark.parametrize("mode", [lambda: torch.device("meta"), FakeTensorMode])
def test_gradients_with_no_values_arrive_and_break_nothing(mode, capsys):
    with mode():
        model = nn.Sequential(nn.Linear(3, 3), nn.ReLU(inplace=True), nn.Linear(3, 1))
        with sl.watch(model, live=True) as seen:
            for _ in range(2):
                model(torch.ones(4, 2, 3)).sum().backward()
    assert seen.never_arrived == [] and seen["0"].shape == (4, 2, 3)
    assert "no values" in str(seen) and "no values" in capsys.readouterr().out
    assert seen.plot().axes[0].get_legend() is None


def jacobian_by_vmap(model, x):
    y = model(x.requires_grad_())
    rows = torch.eye(y.numel()).view(-1, *y.shape)
    return torch.vmap(lambda row: torch.autograd.grad(y, x, row))(rows)[0]


@pytest.mark.parametrize("jacobian", [functools.partial(autograd.jacobian, vectorize=True), jacobian_by_vmap])
def test_batched_gradients_pass_through_and_are_said_to_be_unread(jacobian):
    model, x = nn.Sequential(nn.Linear(3, 3), nn.ReLU(inplace=True), nn.Linear(3, 2)), torch.randn(2, 2, 3)
    with sl.watch(model) as seen:
        found = jacobian(model, x)
    assert torch.equal(found, jacobian(model, x))
    assert seen["0"] is None and "batched" in seen.stats["0"].note
    assert seen.never_arrived == list(dict(model.named_parameters()))


def test_the_figures_of_a_large_gradient_are_those_of_float64():
    w, grad = torch.zeros(200_001, requires_grad=True), torch.randn(200_001) * 1e25
    with sl.watch(w=w) as seen:
        w.backward(grad)
    exact = [float(figure(grad.double())) for figure in (torch.min, torch.max, torch.mean, torch.norm)]
    assert seen.stats["w"][2:6] == pytest.approx(exact, rel=1e-10)


def test_a_sparse_gradient_too_large_to_be_dense():
    size = 1_000_000
    edges = torch.sparse_coo_tensor([[0, 5], [1, 7]], [1.0, 2.0], (size, size), check_invariants=True).requires_grad_()
    with sl.watch(edges=edges) as seen:
        (3 * edges.coalesce().values()).sum().backward()
    assert seen.stats["edges"][2:6] == pytest.approx((0, 3, 6 / size**2, 18**0.5), abs=0)


@pytest.mark.parametrize("order", [1, -1])
def test_sparse_and_dense_gradients_add_up_in_either_order(order):
    table = nn.Embedding(4, 2, sparse=True)
    with sl.watch(table) as seen:
        for loss in (table.weight.sum(), table(torch.tensor([1])).sum())[::order]:
            loss.backward()
    assert torch.equal(seen["weight"], table.weight.grad)


def test_a_float8_gradient():
    h = torch.ones(4, requires_grad=True).to(torch.float8_e4m3fn)
    with sl.watch(h=h) as seen:
        h.float().sum().backward()
    assert seen.stats["h"].norm == 2


def test_a_loop_with_a_reentrant_checkpoint_keeps_only_its_latest_step():
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh())
    with sl.watch(model) as seen:
        for _ in range(3):
            x = torch.randn(2, 3, requires_grad=True)
            checkpoint(model, x, use_reentrant=True).square().sum().backward()
            with torch.no_grad():
                model(x)
        assert len(seen._outputs._alive) == 1 and not seen.never_arrived
    torch.testing.assert_close([seen["0"], seen["1"]], by_hand(model, x))


def mlp():
    return nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 2))


EVALUATIONS = {
    "dropped": lambda model, x: model(x).mean().item(),
    "kept": lambda model, x: [model(x) for _ in range(3)],
    "in eval mode": lambda model, x: [model.eval()(x), model.train()],
    "of a part": lambda model, x: model[0](x),
    "under no_grad": lambda model, x: torch.no_grad()(model)(x),
}


@pytest.mark.parametrize("only", [None, "[0-2]"])
@pytest.mark.parametrize("when", ["before", "between", "after", "before between after"])
@pytest.mark.parametrize("evaluate", EVALUATIONS.values(), ids=EVALUATIONS)
def test_an_evaluation_anywhere_in_a_loop_changes_no_row(evaluate, when, only):
    model, kept = mlp(), []

    def maybe_evaluate(moment):
        if moment in when:
            kept.append(evaluate(model, torch.randn(7, 3)))

    with sl.watch(model, only=only) as seen:
        for x in torch.randn(3, 2, 3):
            maybe_evaluate("before")
            loss = model(x).square().sum()
            maybe_evaluate("between")
            loss.backward()
            maybe_evaluate("after")
    assert seen.never_arrived == [] and not any("#" in name for name in seen)
    torch.testing.assert_close([seen[name] for name in "012"], by_hand(model, x))


def test_a_part_that_a_later_step_cuts_off_is_reported():
    front, back = nn.Linear(2, 2), nn.Linear(2, 2)
    with sl.watch(front=front, back=back) as seen:
        back(front(torch.ones(2))).sum().backward()
        back(front(torch.ones(2)).detach()).sum().backward()
    assert seen.never_arrived == ["front"]


def test_a_dead_call_inside_a_pass_is_reported_and_a_dead_pass_is_mentioned():
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(2, 2)

        def forward(self, x):
            return self.layer(self.layer(x).detach())

    model = Twice()
    with sl.watch(model) as seen:
        model(torch.ones(2)).sum().backward()
        model(torch.ones(2))
    assert seen.never_arrived == ["layer"]
    assert "no backward reached is left out" in str(seen)


def test_a_long_evaluation_piles_nothing_up_and_an_error_ends_its_pass():
    model = mlp()
    with sl.watch(model) as seen:
        with pytest.raises(RuntimeError):
            model(torch.ones(5))
        model(torch.ones(3)).sum().backward()
        for _ in range(50):
            model(torch.ones(3)).sum().item()
    assert len(seen._outputs._alive) == 2
    assert seen.never_arrived == []


def test_a_module_that_returns_its_parameter_does_not_revive_an_evaluation():
    class Table(nn.Linear):
        def forward(self, _):
            return self.bias

    model = nn.Sequential(Table(3, 3), nn.Tanh())
    with sl.watch(model) as seen:
        for _ in range(3):
            kept = model(None)
            model.zero_grad()
            model(None).sum().backward()
    assert seen.never_arrived == ["0.weight"] and not any("#" in name for name in seen)
    assert torch.equal(seen["0"], model[0].bias.grad) and kept.requires_grad
    assert not model[0].bias._backward_hooks


def test_losses_that_are_kept_keep_no_earlier_steps_gradients():
    model, losses = mlp(), []
    with sl.watch(model) as seen:
        copies = []
        for _ in range(3):
            losses.append(model(torch.ones(3)).sum())
            losses[-1].backward()
            copies.append(weakref.ref(seen["0"]))
        assert [each() is None for each in copies] == [True, True, False]


def test_a_helpers_own_calls_get_no_rows():
    front, back = nn.Linear(2, 2), nn.Linear(2, 2)
    with sl.watch(front=front, back=back) as seen:
        with unwatched():
            back(torch.ones(2))
        front(torch.ones(2)).sum().backward()
    assert seen.never_arrived == ["back.weight", "back.bias"]


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_model_that_is_compiled_inside_the_block():
    model, x = mlp(), torch.randn(2, 3)
    torch.compiler.reset()
    with sl.watch(model) as seen:
        torch.compile(model, backend="eager")(x).square().sum().backward()
    torch.testing.assert_close([seen[name] for name in "012"], by_hand(model, x))


def tuned(blocks=30):
    """A frozen stack with a small trainable adapter in each block."""
    names = ["base", "lora_A", "lora_B"]
    layers = [nn.Sequential(OrderedDict((name, nn.Linear(3, 3)) for name in names)) for _ in range(blocks)]
    model = nn.Sequential(OrderedDict(a_rather_long_name_for_the_layers=nn.Sequential(*layers)))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("lora" in name)
    return model


def test_only_picks_by_one_glob_or_several():
    model, h = tuned(2), torch.ones(3, requires_grad=True)
    with sl.watch(model, only="*.lora_*") as one, sl.watch(model, h=h, only=["*1.base", "*0.lora_A.bias"]) as several:
        model(h).sum().backward()
    assert len(one) == 12 and all(".lora_" in name for name in one)
    assert [name.partition(".")[2] or name for name in several] == ["h", "1.base", "0.lora_A.bias"]
    for name, parameter in model.named_parameters():
        assert "lora" not in name or torch.equal(one[name], parameter.grad)


def test_a_glob_that_picks_nothing_is_refused_and_leaves_no_hook():
    model = tuned(2)
    with pytest.raises(ValueError, match=r"Did you mean '\*lora\*'"):
        sl.watch(model, only="lora")
    for bad in torch.ones(2), [], 3:
        with pytest.raises(TypeError, match="must be a glob"):
            sl.watch(model, only=bad)
    with pytest.raises(TypeError, match="no module"):
        sl.watch(h=torch.ones(1), only="h")
    assert not any(module._forward_hooks for module in model.modules())


def test_frozen_parts_are_left_out_and_blocks_fold_except_the_one_that_differs():
    model = tuned()
    model[0][17].lora_B.bias.register_hook(lambda grad: grad * torch.nan)
    with sl.watch(model) as seen:
        model(torch.ones(3)).sum().backward()
    assert seen.never_arrived == [] and len(seen.left_out) == 61 and seen[seen.left_out[0]] is None
    lines = {line.split()[0].partition(".")[2]: line for line in str(seen).splitlines() if line}
    assert len(lines) < 16 and "1 output and 60 parameters" in str(seen)
    assert "3 NaN" in lines["17.lora_B.bias"] and "NaN" not in lines["[0..16,18..29].lora_B.bias"]
    norms = [block.lora_A.weight.grad.double().norm() for block in model[0]]
    assert lines["[0..29].lora_A.weight"].endswith(f"{min(norms):.3g} to {max(norms):.3g}")
    assert all(name in seen.table(fold=False) for name in seen)


def test_a_parameter_that_is_thawed_and_gets_nothing_is_reported():
    layer = nn.Linear(2, 2).requires_grad_(False)
    with sl.watch(layer) as seen:
        layer.bias.requires_grad_(True)
    assert (seen.never_arrived, seen.left_out) == (["bias"], ["weight"])


def test_many_blocks_get_a_line_for_each_part_and_a_few_keep_their_numbers():
    model = tuned()
    with sl.watch(model) as seen, sl.watch(model, only="*.1?.lora_A.weight") as few:
        model(torch.ones(3)).sum().backward()
    ax = seen.plot().axes[1]
    assert ax.get_xticklabels()[0].get_text() == "…[0..29].lora_A.weight"
    norms = [float(block.lora_A.weight.grad.double().norm()) for block in model[0]]
    assert ax.lines[0].get_ydata().tolist() == pytest.approx(norms, rel=1e-9, abs=0)
    labels = [label.get_text() for label in few.plot().axes[0].get_xticklabels()]
    assert labels == [f"…{number}.lora_A.weight" for number in range(10, 20)]


def test_the_outputs_inside_frozen_loss_get_no_false_rows():
    front, back = mlp(), nn.Sequential(nn.Linear(2, 2), nn.Tanh())
    with sl.watch(front=front, back=back) as seen:
        sl.frozen_loss(lambda z: back(z).sum(1), front(torch.randn(8, 3)), chunks=2).sum().backward()
    assert seen.never_arrived == ["back.0.weight", "back.0.bias"] and "back.1" not in seen


@pytest.mark.parametrize("in_place", [False, True])
def test_a_view_says_so_when_its_gradient_includes_that_of_its_bases_users(in_place, capsys):
    base = torch.ones(6, requires_grad=True) * 2
    view, other = base.view(2, 3), base.sum()
    with sl.watch(view=view, live=True) as seen:
        (other + 3 * nn.ReLU(in_place)(view).sum()).backward()
    assert torch.equal(seen["view"], torch.full((2, 3), 4.0 if in_place else 3.0))
    for shown in seen.stats["view"].note, str(seen), capsys.readouterr().out:
        assert ("other user of its base" in shown) == in_place
