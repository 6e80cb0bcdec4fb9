import copy
import random
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import splitlab as sl
from splitlab.course.models import ResNet18
from tests.architectures import gpt2
from tests.experts import Experts
from tests.oracle import assert_same_grads, assert_same_state
from tests.torchscript import needs_torchscript
from tests.wrapped import Wrapped, wrap_parameters


def mlp(*middle):
    return nn.Sequential(nn.ReLU(inplace=True), nn.Linear(6, 8), *middle, nn.Tanh(), nn.Linear(8, 3))


def rows(count=8):
    return torch.randn(count, 6, requires_grad=True)


def assert_like_plain(fn, *args, tol=1e-5, **options):
    """The losses, and each argument's gradient under uneven weights, are those of one plain call."""
    leaves = [arg for arg in args if arg.requires_grad]
    weights = torch.randn(len(args[0]), device=args[0].device)
    actual, expected = sl.frozen_loss(fn, *args, **options), fn(*(arg.clone() for arg in args))
    torch.testing.assert_close(actual, expected, rtol=tol, atol=tol)
    grads = (torch.autograd.grad(losses, leaves, weights, allow_unused=True) for losses in (actual, expected))
    torch.testing.assert_close(*grads, rtol=tol, atol=tol)


@pytest.mark.parametrize("seed", range(12))
def test_the_front_gets_plain_gradients_and_the_back_end_is_untouched(seed, device):
    torch.manual_seed(seed)
    count, chunks = torch.randint(1, 14, (2,)).tolist()
    front, back = nn.Linear(4, 6).to(device), mlp().to(device)
    reference, plain = copy.deepcopy((front, back))
    x, y = torch.randn(count, 4, device=device), torch.randint(3, (count,), device=device)
    back[1].weight.grad = torch.ones_like(back[1].weight)

    z = front(x)
    losses = sl.frozen_loss(lambda z, y: F.cross_entropy(back(z), y, reduction="none"), z, y, chunks=chunks)
    (losses.square().mean() + losses.max() + z.abs().mean()).backward()
    z = reference(x)
    expected = F.cross_entropy(plain(z.clone()), y, reduction="none")
    (expected.square().mean() + expected.max() + z.abs().mean()).backward()

    assert_same_grads(front, reference, 1e-5)
    assert back[1].weight.grad.eq(1).all() and back[1].bias.grad is None
    assert all(parameter.requires_grad for parameter in back.parameters())


def test_resnet_and_a_soft_prompt_for_gpt2():
    resnet, gpt = ResNet18(width=4).eval(), gpt2().eval()
    assert_like_plain(lambda z: resnet(z).logsumexp(1), torch.randn(5, 3, 32, 32, requires_grad=True), chunks=3)

    def next_token_loss(z, ids):
        logits = gpt(inputs_embeds=z.softmax(2) @ gpt.transformer.wte.weight).logits
        return F.cross_entropy(logits.transpose(1, 2), ids, reduction="none").mean(1)

    assert_like_plain(next_token_loss, torch.randn(6, 5, 101, requires_grad=True), torch.randint(101, (6, 5)))
    assert all(parameter.grad is None for parameter in gpt.parameters())


def test_every_argument_that_needs_a_gradient_gets_it():
    back, z, target, unused = mlp(), rows(), rows(), rows()
    temperature = torch.tensor(2.0, requires_grad=True).expand(8)

    def fn(z, same, target, temperature, unused, power):
        return (back(z + same) - back(target)).abs().pow(power).sum(1) / temperature

    assert_like_plain(fn, z, z, target, temperature, unused, torch.tensor(2), chunks=3)


def test_nests_and_the_result_is_a_tensor_like_any_other():
    a, b = rows(), rows()
    losses = sl.frozen_loss(lambda z, sign: sign * (z["a"] * z["b"][0]).sum(1, keepdim=True), {"a": a, "b": [b]}, -1)
    losses *= 2
    losses.sum().backward(retain_graph=True)
    losses.sum().backward()
    assert torch.equal(a.grad, -4 * b) and torch.equal(b.grad, -4 * a)


def test_an_empty_batch_and_a_squeezed_single_row():
    back = nn.Linear(6, 1)
    sl.frozen_loss(lambda z: back(z)[:, 0], z := rows(0)).sum().backward()
    assert z.grad.shape == (0, 6)
    assert_like_plain(lambda z: back(z).squeeze(), rows(3))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_inside_the_back_end(reentrant):
    back, z = mlp()[1:], rows()
    sl.frozen_loss(lambda z: checkpoint(back, z, use_reentrant=reentrant).sum(1), z).sum().backward()
    torch.testing.assert_close(z.grad, torch.autograd.grad(back(z).sum(), z)[0])
    assert all(parameter.grad is None for parameter in back.parameters())


def test_a_function_that_takes_a_gradient_of_its_own():
    energy = mlp()[1:]

    def force(z):
        return torch.autograd.grad(energy(z).sum(), z, create_graph=True)[0].square().sum(1)

    assert_like_plain(force, rows())


def test_a_padded_transformer_whose_no_grad_path_differs():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval()
    z, padding = torch.randn(6, 5, 8, requires_grad=True), torch.arange(5) >= torch.randint(1, 5, (6, 1))
    assert_like_plain(lambda z, padding: encoder(z, src_key_padding_mask=padding)[..., 0].mean(1), z, padding)

    def distance(z, target, padding):
        ours, theirs = (encoder(h, src_key_padding_mask=padding) for h in (z, target))
        return (ours - theirs).square().mean((1, 2))

    padding[:, 1:] = torch.arange(1, 5) >= 3
    with sl.frozen(encoder):
        assert_like_plain(distance, z, torch.randn_like(z), padding, chunks=6)


@pytest.mark.filterwarnings("ignore:Using `torch.compile")
@pytest.mark.parametrize("backend", ["aot_eager", "eager"])
def test_a_compiled_back_end(backend):
    back = mlp()
    compiled = torch.compile(back, backend=backend)
    assert_like_plain(lambda z: compiled(z * 1).sum(1), rows())
    assert all(parameter.grad is None for parameter in back.parameters())


@pytest.mark.parametrize("noise", [F.dropout, lambda z: z * random.random()], ids=["dropout", "python"])
def test_with_randomness_the_gradient_belongs_to_the_loss_returned(noise):
    z = rows()
    losses = sl.frozen_loss(lambda z: noise(z).sum(1), z)
    losses.sum().backward()
    torch.testing.assert_close((z.grad * z).sum(1), losses)


def test_the_check_leaves_the_random_stream_alone():
    def draw_after(check):
        torch.manual_seed(1)
        sl.frozen_loss(lambda z: F.dropout(z).sum(1), rows(), check=check)
        return torch.rand(())

    assert draw_after(True) == draw_after(False)


def test_batch_norm_in_training_is_refused_before_it_changes_anything():
    back = mlp(nn.BatchNorm1d(8))
    before = copy.deepcopy(back)
    with pytest.raises(sl.SplitlabError, match=r"Sequential\.2 is a BatchNorm1d.*\.eval\(\)"):
        sl.frozen_loss(lambda z: back(z).sum(1), rows())
    assert_same_state(back, before)
    assert all(parameter.requires_grad for parameter in back.parameters())
    assert_like_plain(lambda z: back.eval()(z).sum(1), rows())


def test_a_back_end_that_changes_its_buffers_is_refused():
    back = nn.utils.parametrizations.spectral_norm(nn.Linear(6, 2))
    with pytest.raises(sl.SplitlabError, match=r"changes .* at each call"):
        sl.frozen_loss(lambda z: back(z).sum(1), rows())
    assert_like_plain(lambda z: back.eval()(z).sum(1), rows())


MIXERS = {
    "centred": lambda z: (z - z.mean(0)).square().sum(1),
    "contrastive": lambda z: (z @ z.T / 9).logsumexp(1),
    "weakly": lambda z: z.square().sum(1) + 0.01 * z.mean(0).square().sum(),
    "detached": lambda z: z.square().sum(1) / z.detach().norm(),
    "with dropout": lambda z: F.dropout(z.softmax(0), 0.1).square().sum(1),
    "causal": lambda z: z.cumsum(0).square().sum(1),
    "count": lambda z: z.square().sum(1) / len(z),
    "position": lambda z: z.square().sum(1) * torch.arange(1.0, 9)[: len(z)],
}


@pytest.mark.parametrize("chunks", [1, 2, 3, 4, 8])
@pytest.mark.parametrize("mixer", MIXERS)
def test_a_function_that_mixes_rows_is_refused(mixer, chunks):
    with pytest.raises(sl.SplitlabError, match="depends on the other rows"):
        sl.frozen_loss(MIXERS[mixer], rows(), chunks=chunks)


@pytest.mark.parametrize("chunks", [2, 4, 8])
def test_one_scalar_is_refused(chunks):
    with pytest.raises(ValueError, match='reduction="none"'):
        sl.frozen_loss(lambda z: z.square().mean(), rows(), chunks=chunks)


def test_a_second_order_gradient_is_refused():
    z = rows()
    with pytest.raises(sl.SplitlabError, match=r"create_graph.*sl\.frozen"):
        torch.autograd.grad(sl.frozen_loss(lambda z: z.square().sum(1), z).sum(), z, create_graph=True)


def test_a_tensor_that_would_silently_get_no_gradient_is_refused():
    front, back, gain = nn.Linear(6, 6), mlp(), nn.Parameter(torch.ones(3))
    z = front(rows().detach())
    for stray, shape in ((gain, r"\(3,\)"), (z.mean(), r"\(6.*\)")):
        with pytest.raises(sl.SplitlabError, match=f"shape {shape} that needs a gradient"):
            sl.frozen_loss(lambda z, stray=stray: (back(z) * stray).sum(1), z)
    assert gain.grad is None and front.weight.grad is None
    with sl.frozen(gain):
        sl.frozen_loss(lambda z: (back(z) * gain).sum(1), z).sum().backward()
    assert front.weight.grad is not None


def test_a_trainable_head_or_adapter_on_a_frozen_back_end_is_refused():
    back, head, adapted = mlp().requires_grad_(False), nn.Linear(3, 9), mlp().requires_grad_(False)
    adapted[-1].bias.requires_grad_()
    for fn, name in ((lambda z: head(back(z)).sum(1), "Linear.weight"), (lambda z: adapted(z).sum(1), "3.bias")):
        sl.frozen_loss(fn, rows()).sum().backward()
        with pytest.raises(sl.SplitlabError, match=f"this optimizer holds .*{name}"):
            torch.optim.SGD([*head.parameters(), adapted[-1].bias]).step()
        with sl.frozen(head, adapted):
            assert_like_plain(fn, rows())


def test_a_back_end_with_one_fixed_layer_keeps_its_flags():
    back = mlp()
    back[1].requires_grad_(False)
    assert_like_plain(lambda z: back(z).sum(1), rows())
    assert [parameter.requires_grad for parameter in back.parameters()] == [False, False, True, True]


def test_a_weight_on_both_sides_is_refused_unless_frozen_on_purpose():
    layer = nn.Linear(6, 6)
    z = layer(rows())
    with pytest.raises(sl.SplitlabError, match="only a part of its gradient"):
        sl.frozen_loss(lambda z: layer(z).sum(1), z)
    with sl.frozen(layer):
        losses = sl.frozen_loss(lambda z: layer(z).sum(1), z)
    losses.sum().backward()
    torch.testing.assert_close(layer.bias.grad, 8 * layer.weight.sum(0))


def test_a_back_end_that_cuts_the_graph_is_refused():
    with pytest.raises(sl.SplitlabError, match="would not learn"):
        sl.frozen_loss(lambda z: z.detach().sum(1), rows())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_no_backward_runs_without_grad_mode(mode):
    back, z = mlp(), rows()
    with sl.track_memory() as memory, mode():
        losses = sl.frozen_loss(lambda z: back(z).sum(1), z)
    assert "backward" not in memory.peaks
    assert not losses.requires_grad
    torch.testing.assert_close(losses, back(z.clone()).sum(1))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("size", [1e-10, 1e-6, 1, 300])
def test_under_autocast_with_a_scaler_it_is_as_exact_as_half_precision_allows(size, dtype, device):
    front, back, x = nn.Linear(4, 6).to(device), mlp()[1:].to(device), torch.randn(8, 4, device=device)

    def fn(z):
        return size * back(z).float().square().mean(1)

    (exact,) = torch.autograd.grad(fn(front(x)).mean(), front.weight)
    scaler = torch.amp.GradScaler(device, init_scale=16 / size)
    with torch.autocast(device, dtype):
        loss = sl.frozen_loss(fn, front(x), chunks=4).mean()
    scaler.scale(loss).backward()
    scaler.unscale_(torch.optim.SGD(front.parameters()))
    assert (front.weight.grad - exact).norm() < 4 * torch.finfo(dtype).eps * exact.norm()


def test_a_true_overflow_reaches_the_scaler():
    z = torch.zeros(4, 2, dtype=torch.half, requires_grad=True)
    sl.frozen_loss(lambda z: z.sqrt().sum(1), z).sum().backward()
    assert not z.grad.isfinite().any()


def test_another_threads_modules_stay_trainable():
    other, seen = nn.Linear(6, 1), []

    def fn(z):
        thread = threading.Thread(target=lambda: seen.append(other(torch.ones(6)).requires_grad))
        thread.start()
        thread.join()
        return z.sum(1)

    sl.frozen_loss(fn, rows())
    assert seen and all(seen)


def test_it_takes_a_fraction_of_the_memory():
    back = nn.Sequential(*(layer for _ in range(16) for layer in (nn.Linear(16, 16), nn.Tanh()))).requires_grad_(False)
    z = torch.randn(16, 500, 16, requires_grad=True)

    def peak(run):
        with sl.track_memory() as memory:
            torch.autograd.grad(run(lambda z: back(z).mean((1, 2)), z).sum(), z)
        return memory.peak

    assert 4 * peak(sl.frozen_loss) < peak(lambda fn, z: fn(z))


@pytest.mark.parametrize(
    ("fn", "others", "options", "error", "message"),
    [
        (torch.sum, (), {"chunks": 0}, ValueError, "chunks is 0"),
        (torch.sum, (), {"chunks": 2.5}, TypeError, "chunks is 2.5"),
        (torch.sum, (torch.ones(7),), {}, ValueError, r"shape \(7,\), but z has 8 rows"),
        (torch.sum, (list("abcdefgh"),), {}, TypeError, "only tensors are split"),
        (torch.ones(1), (), {}, TypeError, "fn is a Tensor"),
        (torch.tanh, (), {}, ValueError, r"returned shape \(2, 6\).*\.sum\(1\).*labels != -100"),
        (lambda z: z.argmax(1), (), {}, TypeError, "torch.int64"),
    ],
)
def test_bad_arguments(fn, others, options, error, message):
    with pytest.raises(error, match=message):
        sl.frozen_loss(fn, rows(), *others, **options)


@pytest.mark.parametrize("chunks", [2, 8])
def test_targets_that_fn_closes_over_get_the_way_out(chunks):
    z, y = torch.randn(8, 3, requires_grad=True), torch.randn(8, 3)
    with pytest.raises((RuntimeError, ValueError), match="pass them after z"):
        sl.frozen_loss(lambda z: (z - y).square().sum(1), z, chunks=chunks)


class Steered(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z, change):
        ctx.change = change
        return z.clone()

    @staticmethod
    def backward(ctx, grad):
        return ctx.change(grad), None


def hooked(h, change):
    if h.requires_grad:
        h.register_hook(change)
    return h


def through_a_node_hook(h, change):
    h.grad_fn.register_prehook(lambda grads: (change(grads[0]),))
    return h


CHANGES = {
    "centred": lambda grad: grad - 0.5 * grad.mean(0),
    "weakly": lambda grad: grad + 0.05 * grad.roll(1, 0),
    "count": lambda grad: grad / len(grad),
    "normalized": lambda grad: grad / grad.norm(dim=1, keepdim=True),
    "clipped": lambda grad: grad.clamp(-20, 20),
    "guided": torch.relu,
}


@pytest.mark.parametrize("chunks", [None, 1, 3, 4, 8])
@pytest.mark.parametrize("how", [Steered.apply, hooked, through_a_node_hook])
@pytest.mark.parametrize("change", CHANGES)
def test_a_backward_that_mixes_rows_or_isnt_linear_is_refused(change, how, chunks):
    with pytest.raises(sl.SplitlabError, match="a row's gradient changes"):
        sl.frozen_loss(lambda z: how(z * 2, CHANGES[change]).square().sum(1), rows(), chunks=chunks)


@pytest.mark.parametrize("noise", [torch.clone, F.dropout], ids=["plain", "dropout"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("cut", [torch.Tensor.detach, lambda t: t.data, torch.no_grad()(torch.clone)])
def test_a_straight_through_term_of_the_whole_batch_is_refused(cut, dtype, noise):
    def fn(z):
        return noise(z + (z.mean(0) - cut(z.mean(0)))).float().square().sum(1)

    with pytest.raises(sl.SplitlabError, match="a row's gradient changes"):
        sl.frozen_loss(fn, torch.randn(8, 32, dtype=dtype, requires_grad=True), chunks=8)


def test_clipping_is_refused_in_a_batch_of_one_row():
    with pytest.raises(sl.SplitlabError, match="a row's gradient changes"):
        sl.frozen_loss(lambda z: hooked(z * 2, CHANGES["clipped"]).square().sum(1), rows(1))


@pytest.mark.parametrize("count", [1, 2, 8])
@pytest.mark.parametrize("how", [Steered.apply, hooked])
def test_a_linear_change_of_each_rows_own_gradient_is_exact(how, count):
    back = mlp()

    def fn(z):
        return how(back(z + (z.round() - z).detach()), lambda grad: -0.3 * grad).square().sum(1)

    assert_like_plain(fn, rows(count))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("noise", [nn.Identity(), nn.Dropout()], ids=["plain", "dropout"])
def test_rounding_and_dropout_arent_taken_for_a_mixing_backward(noise, dtype):
    back = mlp(nn.ReLU(), noise, nn.Linear(8, 8), nn.ReLU())

    def fn(z, y):
        return F.cross_entropy(50 * back(Steered.apply(z, torch.neg)), y, reduction="none")

    for _ in range(20):
        with torch.autocast("cpu", dtype):
            losses = sl.frozen_loss(fn, rows(4), torch.randint(3, (4,)))
        assert losses.isfinite().all()


@pytest.mark.parametrize(
    ("width", "wrap", "chunks", "expected"),
    [
        (8, torch.clone, None, [3, 32]),
        (2**15, torch.clone, None, [3, 5, 5, 4, 5, 4, 5, 4]),
        (2**17, torch.clone, None, [3] + [2] * 16),
        (8, lambda z: Steered.apply(z, torch.clone), None, [3] + [2] * 16),  # It could hide any amount of memory.
        (8, torch.clone, 16, [2] * 16),
    ],
)
def test_by_default_only_small_chunks_are_joined(width, wrap, chunks, expected):
    sizes, z = [], torch.randn(32, width, requires_grad=True)
    losses = sl.frozen_loss(lambda z: sizes.append(len(z)) or wrap(z).sin().sum(1), z, chunks=chunks, check=False)
    losses.sum().backward()
    assert sizes == expected
    torch.testing.assert_close(z.grad, z.detach().cos())


def test_an_ordinary_back_end_runs_backward_once_a_row():
    back, z, sizes = mlp(), rows(), []
    gradient = torch.ops.aten.tanh_backward.default

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            sizes.extend([len(args[0])] if func is gradient else [])
            return func(*args, **(kwargs or {}))

    with Counting():
        sl.frozen_loss(lambda z: back(z).sum(1), z, chunks=8)
    assert sizes == [1] * 8


def test_a_batch_with_no_labels_gives_constant_zeros():
    back, z = mlp(), rows()

    def fn(z, y):
        losses, known = z.new_zeros(len(z)), y >= 0
        if known.any():
            losses[known] = F.cross_entropy(back(z[known]), y[known], reduction="none")
        return losses

    assert_like_plain(fn, z, torch.tensor([-1, -1, 2, 0, -1, 1, -1, -1]))
    assert torch.equal(sl.frozen_loss(fn, z, torch.full((8,), -1)), torch.zeros(8))


def test_a_hook_may_make_the_embeddings_a_leaf_as_transformers_does_for_checkpoints():
    back, table = mlp(), nn.Embedding(5, 6)
    table.register_forward_hook(lambda _module, _args, output: output.requires_grad_())
    assert_like_plain(lambda z, ids: back(z + table(ids)).sum(1), rows(), torch.randint(5, (8,)))


@pytest.mark.parametrize("compiled", [True, False], ids=["compiled", "reentrant checkpoint"])
def test_float16_that_one_node_hides_is_scaled_and_compiled_once(compiled):
    back, z = mlp()[1:].requires_grad_(False), rows()
    counter = CompileCounterWithBackend("aot_eager")

    def quiet(z):
        return 1e-8 * back(z).float().square().sum(1)

    fn = torch.compile(quiet, backend=counter) if compiled else lambda z: checkpoint(quiet, z, use_reentrant=True)
    [expected], counts = torch.autograd.grad(2**24 * quiet(z).sum(), z), []
    for _ in range(2):
        with torch.autocast("cpu", torch.float16):
            losses = sl.frozen_loss(fn, z, chunks=2)
        counts.append(counter.frame_count)
        assert (torch.autograd.grad(2**24 * losses.sum(), z)[0] - expected).norm() < 0.01 * expected.norm()
    assert counts[0] == counts[1]


def test_float16_code_that_overwrites_its_activations_is_refused():
    fn = torch.compile(lambda z: z.sin().mm(z.new_ones(6, 6)).sin().sum(1), backend="aot_eager", dynamic=True)
    z = rows().half()
    fn(z * 1).sum().backward()
    with pytest.raises(sl.SplitlabError, match="one backward only"):
        sl.frozen_loss(fn, z, chunks=2)


@pytest.mark.parametrize(("tokens", "expected"), [(1, [2, 16]), (100, [2, 6, 5, 5]), (1000, [2] + [1] * 16)])
def test_by_default_a_chunk_is_no_smaller_than_the_weights(tokens, expected):
    back, sizes = nn.Sequential(nn.Linear(8, 512), nn.Embedding(10**5, 6)), []
    back.forward = lambda z: sizes.append(len(z)) or back[0](z).mean((1, 2))
    sl.frozen_loss(back, torch.randn(16, tokens, 8, requires_grad=True))
    assert sizes == expected


OWN_GENERATOR = torch.Generator()
NOISES = {
    "faint dropout": lambda z: F.dropout(z, 1e-9),
    "dropout": F.dropout,
    "channels": lambda z: F.dropout1d(z[:, :, None], 0.2)[:, :, 0],
    "alpha dropout": lambda z: F.alpha_dropout(z, 0.2, training=True),
    "attention": lambda z: F.scaled_dot_product_attention(*[z.view(-1, 1, 3, 2)] * 3, dropout_p=0.3).flatten(1),
    "stochastic depth": lambda z: z + z * (0.8 + torch.rand(len(z), 1)).floor(),
    "gaussian": lambda z: z + torch.randn_like(z),
    "normal": lambda z: z + torch.normal(z.detach(), 2.0),
    "mask": lambda z: z * torch.bernoulli(torch.full_like(z, 0.6)),
    "gumbel": F.gumbel_softmax,
    "time step": lambda z: z * torch.randint(1, 1000, (len(z), 1)),
    "sample": lambda z: z * (1 + torch.multinomial(z.softmax(1), 1)),
    "rrelu": lambda z: F.rrelu(z, training=True),
    "own generator": lambda z: z + torch.randn(z.shape, generator=OWN_GENERATOR),
    "python": lambda z: z * random.random(),
}
HIDDEN = {
    "count": lambda losses: losses / len(losses),
    "position": lambda losses: losses * torch.arange(1, len(losses) + 1),
    "gradient": lambda losses: Steered.apply(losses, CHANGES["count"]),
}


@pytest.mark.parametrize("chunks", [None, 4, 8])
@pytest.mark.parametrize("noise", NOISES)
def test_noise_is_no_fault_and_hides_none(noise, chunks):
    def fn(z):
        return NOISES[noise](z).square().sum(1)

    assert sl.frozen_loss(fn, rows(), chunks=chunks).requires_grad
    assert sl.frozen_loss(lambda z: Steered.apply(fn(z), torch.neg), rows(), chunks=chunks).requires_grad
    for fault in HIDDEN.values():
        with pytest.raises(sl.SplitlabError, match="the other rows"):
            sl.frozen_loss(lambda z, fault=fault: fault(fn(z)), rows(), chunks=chunks)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_a_transformer_in_training_mode_is_checked_too(mode):
    gpt, z = gpt2().train(), torch.randn(8, 5, 32, requires_grad=True)

    def fn(z):
        return gpt(inputs_embeds=z).logits.float().logsumexp(2).sum(1)

    with mode():
        assert sl.frozen_loss(fn, z, chunks=4).isfinite().all()
        with pytest.raises(sl.SplitlabError, match="their number"):
            sl.frozen_loss(lambda z: fn(z) / len(z), z, chunks=4)


@pytest.mark.parametrize("draw", [np.random.random, np.random.default_rng(0).random])
def test_noise_that_could_hide_a_fault_is_refused_with_the_way_out(draw):
    with pytest.raises(sl.SplitlabError, match="draw it outside fn"):
        sl.frozen_loss(lambda z: (z * torch.from_numpy(draw(z.shape))).sum(1), rows())


@pytest.mark.parametrize("chunks", [None, 8])
def test_rows_with_no_labels_hide_nothing(chunks):
    known = torch.tensor([0, 0, 0, 1, 0, 0, 0, 0])
    with pytest.raises(sl.SplitlabError, match="their number"):
        sl.frozen_loss(lambda z, known: known * z.square().sum(1) / len(z), rows(), known, chunks=chunks)


def test_the_mean_over_tokens():
    gpt, z, labels = gpt2().eval(), torch.randn(4, 6, 32, requires_grad=True), torch.randint(101, (4, 6))
    labels[0, 2:] = labels[2] = -100

    def summed(z, targets):
        logits = gpt(inputs_embeds=z).logits[:, :-1]
        return F.cross_entropy(logits.transpose(1, 2), targets, reduction="none").sum(1)

    loss = sl.frozen_loss(summed, z, labels[:, 1:], chunks=4).sum() / (labels[:, 1:] != -100).sum()
    expected = gpt(inputs_embeds=z, labels=labels).loss
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(torch.autograd.grad(loss, z), torch.autograd.grad(expected, z))


class Models:
    def __init__(self):
        self.front, self.back, self.head = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 1)

    def losses(self, z):
        return self.head(self.back(z))[:, 0].square()

    def backward(self):
        sl.frozen_loss(self.losses, self.front(rows().detach())).mean().backward()

    def sgd(self, *names):
        return torch.optim.SGD([weight for name in names for weight in getattr(self, name).parameters()], lr=0.1)


@pytest.mark.parametrize("case", ["one optimizer", "its own", "another loss too", "zeros", "closure"])
def test_a_head_that_an_optimizer_holds_is_refused(case):
    models = Models()
    optimizer = models.sgd("head") if case == "its own" else models.sgd("front", "head")
    before = copy.deepcopy(models.front)
    if case in ("another loss too", "zeros"):
        models.head(rows()).sum().mul(case != "zeros").backward()
    with pytest.raises(sl.SplitlabError, match=r"this optimizer holds Linear\.bias, Linear\.weight"):
        optimizer.step(models.backward) if case == "closure" else (models.backward(), optimizer.step())
    if case != "closure":
        assert_same_state(models.front, before)


def test_optimizers_that_mean_no_such_thing_step():
    models = Models()
    everything, before = models.sgd("front", "back", "head"), copy.deepcopy(models.head)
    with sl.frozen(models.back, models.head):  # Frozen on purpose.
        models.backward()
    everything.step(), everything.zero_grad()
    assert_same_state(models.head, before)

    for _ in range(2):  # A GAN.
        with sl.frozen(models.back, models.head):
            models.backward()
        models.sgd("front").step(), everything.zero_grad()
        models.losses(rows()).mean().backward(), models.sgd("back", "head").step(), everything.zero_grad()
    assert not torch.equal(models.head.weight, before.weight)

    models.losses(rows()), sl.frozen_loss(models.losses, rows())  # No backward follows, so nothing is missing.
    everything.step()


@pytest.mark.parametrize("order", ["before", "together", "after the front's step"])
def test_a_head_with_its_own_optimizer_and_another_loss_is_refused(order):
    models = Models()
    before, other = copy.deepcopy(models.head), models.head(rows()).sum()
    if order == "before":
        other.backward()
    loss = sl.frozen_loss(models.losses, models.front(rows())).mean()
    (loss + other if order == "together" else loss).backward()
    models.sgd("front").step()
    if order == "after the front's step":
        other.backward()
    with pytest.raises(sl.SplitlabError, match=r"this optimizer holds Linear\.bias.*sl\.frozen"):
        models.sgd("head").step()
    assert_same_state(models.head, before)


@pytest.mark.parametrize("chunks", [None, 4, 16])
@pytest.mark.parametrize("noise", [nn.Identity(), nn.Dropout()], ids=["plain", "dropout"])
def test_experts_of_limited_capacity_are_refused(noise, chunks):
    limited, unlimited = Experts(6, capacity=20), Experts(6, capacity=64)
    with pytest.raises(sl.SplitlabError, match="limited capacity"):
        sl.frozen_loss(lambda z: limited(noise(z)).square().sum(1), rows(64), chunks=chunks)
    assert_like_plain(lambda z: unlimited(z).square().sum(1), rows(64), chunks=chunks)


@pytest.mark.parametrize("noise", [nn.Identity(), nn.Dropout(1e-9), nn.Dropout()])
def test_a_back_end_whose_tensors_have_no_memory_of_their_own(noise):
    back, z = wrap_parameters(nn.Sequential(nn.Linear(6, 8, bias=False), noise, nn.ReLU())), Wrapped(torch.randn(8, 6))
    losses = sl.frozen_loss(lambda z: back(z).sum(1), z.requires_grad_(), chunks=3)
    losses.sum().backward()
    assert (z.grad * z).sum(1).tolist() == pytest.approx(losses.tolist(), abs=1e-5)


def test_noise_in_backward_is_no_fault():
    z = rows()
    sl.frozen_loss(lambda z: Steered.apply(z, F.dropout).sum(1), z, chunks=4).sum().backward()
    assert set(z.grad.unique().tolist()) == {0, 2}


class Gate(nn.Module):
    """Experts of limited capacity, in a form that compiles whole."""

    def __init__(self, capacity):
        super().__init__()
        self.capacity, self.router = capacity, nn.Linear(6, 4).requires_grad_(False)

    def forward(self, x):
        gates = self.router(x).softmax(1)
        chosen = F.one_hot(gates.argmax(1), 4)
        return x.square().sum(1) * (1 + (gates * chosen * (chosen.cumsum(0) <= self.capacity)).sum(1))


@pytest.mark.filterwarnings("ignore:Using `torch.compile", "ignore:`torch.jit.script` is deprecated")
@pytest.mark.parametrize(
    "hide",
    [
        pytest.param(lambda back: torch.jit.script(back), marks=needs_torchscript),
        lambda back: torch.compile(back, backend="aot_eager"),
    ],
)
def test_compiled_and_scripted_experts_of_limited_capacity_are_refused(hide):
    with pytest.raises(sl.SplitlabError, match="limited capacity"):
        sl.frozen_loss(hide(Gate(capacity=10)), rows(64), chunks=8)
    assert_like_plain(hide(Gate(capacity=64)), rows(64), chunks=8)


def route(x: torch.Tensor, capacity: int) -> torch.Tensor:
    chosen = F.one_hot(x.argmax(1), 6)
    return (x * chosen * (chosen.t().cumsum(1).t() <= capacity)).square().sum(1)


def count_off(x, capacity):
    return (x * ((x.abs() > 0).cumsum(0) <= capacity)).square().sum(1)


def list_the_first(x, capacity):
    (admitted,) = torch.where(x[:, 0].abs() > 0)
    return x.square().sum(1).index_fill(0, admitted[capacity:], 0)


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
@pytest.mark.parametrize(
    "make",
    [pytest.param(lambda: torch.jit.script(route), marks=needs_torchscript), lambda: count_off, lambda: list_the_first],
)
def test_a_capacity_is_refused_in_a_scripted_function_and_behind_a_threshold(make):
    limit = make()
    with pytest.raises(sl.SplitlabError, match="limited capacity"):
        sl.frozen_loss(lambda z: limit(z, 10), rows(64), chunks=8)
    assert_like_plain(lambda z: limit(z, 64), rows(64), chunks=8)
