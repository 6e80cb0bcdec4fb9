import copy
import importlib
import inspect
import pickle
from collections import OrderedDict

import pytest
import torch
from torch import nn

import splitlab as sl
from splitlab.core.nest import tensors_in
from splitlab.course.models import ResNet18, lenet
from splitlab.staging.partition import Partition
from tests import architectures
from tests.staging.zoo import CASES, assert_like_eager, sent


def chain():
    twice = nn.Linear(4, 4)
    inner = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.BatchNorm1d(4))
    return nn.Sequential(twice, inner, nn.Dropout(), twice, nn.Linear(4, 2))


@pytest.mark.parametrize("at", ["0", "1", "1.0", "3", ["0", "1.1", "3"]])
def test_a_sequential_needs_no_example(at):
    model = chain()
    stages = sl.stages(model, at)
    assert_like_eager(model, stages, torch.randn(5, 4))
    assert_like_eager(model, [sent(stage)[0] for stage in stages], torch.randn(3, 4))
    assert {key for stage in stages for key in stage.state_dict()} == set(model.state_dict())


def test_a_layer_may_work_in_place_on_a_fresh_leaf():
    front, back = sl.stages(chain(), "1.0")
    leaf = front(torch.randn(5, 4)).detach().requires_grad_()
    back(leaf).sum().backward()
    assert torch.equal(leaf.grad[leaf < 0], torch.zeros(int((leaf < 0).sum())))


def test_a_write_to_one_of_two_aliases_is_refused():
    class Fork(nn.Module):
        def forward(self, x):
            return x, x[:1]

    class Join(nn.Module):
        def forward(self, pair):
            return (pair[0].relu_() if self.training else pair[0]) + pair[1]

    model, x = nn.Sequential(nn.Linear(4, 4), Fork(), Join()), torch.randn(3, 4)
    front, back = sl.stages(model, "1")
    with pytest.raises(sl.SplitlabError, match="shares its memory"):
        back(front(x))
    assert_like_eager(model.eval(), [front, back], x)


def test_a_sequential_with_its_own_forward_or_hooks_is_not_just_sliced():
    class Residual(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    model, x = nn.Sequential(Residual(nn.Linear(4, 4), nn.Linear(4, 4)), nn.Linear(4, 2)), torch.randn(3, 4)
    assert_like_eager(model, sl.stages(model, "0.0", x), x)
    partition, direct = Partition(model, "0"), sl.stages(model, "0")
    assert partition.stages((x,), {}) == partition.stages((x,), {})
    model.register_forward_hook(lambda module, args, out: out * args[0].sum())
    assert_like_eager(model, partition.stages((x,), {}), x)
    with pytest.raises(sl.SplitlabError, match="changed after it was cut"):
        direct[0](x)


def test_a_replaced_layer_is_noticed():
    model, x = chain(), torch.randn(3, 4)
    partition = Partition(model, "1")
    model[4] = nn.Linear(4, 7)
    assert_like_eager(model, partition.stages((x,), {}), x)


def test_a_cut_may_follow_a_module_list():
    build, inputs, _ = CASES["unet"]
    model = build()
    front, back = sl.stages(model, "down", inputs(2, 0))
    assert list(front.parameters()) == list(model.down.parameters())
    assert_like_eager(model, [front, back], **inputs(2, 1))


def test_a_deep_copy_of_a_stage_has_weights_of_its_own():
    model, x = ResNet18(width=4).eval(), torch.randn(1, 3, 32, 32)
    front, back = sl.stages(model, "layer2", x)
    twin = copy.deepcopy(back)
    assert not set(twin.parameters()) & set(model.parameters())
    assert torch.equal(twin(front(x)), model(x))


def test_a_pickled_stage_keeps_its_hooks_for_saving_and_loading():
    def rename(module, state, prefix, *_):
        state[f"{prefix}weight"] = state.pop(f"{prefix}kernel")

    model, x = ResNet18(width=4), torch.randn(2, 3, 32, 32)
    model.fc.register_load_state_dict_pre_hook(rename)
    back = pickle.loads(pickle.dumps(sl.stages(model, "layer2", x)[1]))
    state = back.state_dict()
    state["fc.kernel"] = torch.ones_like(state.pop("fc.weight"))
    back.load_state_dict(state)
    assert back.fc.weight.eq(1).all()


def test_stages_that_are_copied_together_keep_their_tie():
    build, inputs, at = CASES["gpt2"]
    front, back = copy.deepcopy(sl.stages(build(), at, inputs(2, 4)))
    assert front.transformer.wte.weight is back.lm_head.weight


@pytest.mark.parametrize(
    ("at", "error", "message"),
    [
        ("0.bn1", ValueError, "Did you mean 'layer1.0.bn1'"),
        ("layer_2", ValueError, "no submodule named 'layer_2'. Did you mean 'layer2'. A cut can follow: conv1, "),
        ("", ValueError, "no submodule named ''"),
        (2, TypeError, "at must be a submodule's name or a list of names, not 2"),
        ([], ValueError, "at is empty"),
        (["bn1", "bn1"], ValueError, "'bn1' twice"),
        (["layer3", "layer1"], ValueError, "'layer1' after 'layer3'"),
        ("fc", ValueError, "nothing runs after 'fc'"),
        ("layer1.0.relu", sl.SplitlabError, "called 2 times.* A cut can follow: layer1.0.conv1, layer1.0.bn1"),
    ],
)
def test_bad_cuts_are_named(at, error, message):
    with pytest.raises(error, match=message):
        sl.stages(ResNet18(width=4), at, torch.randn(2, 3, 32, 32))


def test_other_bad_arguments_are_named():
    model, x = ResNet18(width=4), torch.randn(2, 3, 32, 32)
    with pytest.raises(TypeError, match="example is needed"):
        sl.stages(model, "layer1")
    with pytest.raises(TypeError, match=r"must be an nn\.Module, not function"):
        sl.cuts(lenet, x)
    with pytest.raises(ValueError, match="depth must be"):
        sl.cuts(model, x, depth=0)
    with pytest.raises(ValueError, match="'0' after '1'"):
        sl.stages(chain(), ["1", "0"])
    with pytest.raises(sl.SplitlabError, match="lazy module"):
        sl.cuts(nn.Sequential(nn.LazyLinear(2), nn.ReLU()), x)
    front, back = sl.stages(model, "layer1.0.bn1", x)
    with pytest.raises(TypeError, match="takes all that the stage before it returned"):
        back(front(x)[0])


@pytest.mark.parametrize("name", ["unet", "gpt2"])
def test_the_table_gives_the_bytes_that_do_cross(name):
    build, inputs, _ = CASES[name]
    model, batch = build(), inputs(2, 5)
    for cut, row in list(sl.cuts(model, batch).items())[::4]:
        front, back = sl.stages(model, cut, batch)
        crossing, early = tensors_in(front(**batch)), set(front.parameters())
        assert row.parameters == sum(p.numel() for p in early), cut
        assert row.tied == sum(p.nbytes for p in early & set(back.parameters())), cut
        assert (row.bytes, row.tensors) == (sum(tensor.nbytes for tensor in crossing), len(crossing)), cut


def test_the_table_is_in_running_order_and_keeps_names_as_text():
    table = sl.cuts(lenet(), torch.randn(2, 1, 28, 28), depth=1)
    assert list(table) == ["conv1", "conv2", "fc1", "fc2"]
    assert repr(table).splitlines()[2].split() == ["conv2", "3.2", "kB", "1", "4%"]
    odd = nn.Sequential(OrderedDict({"<b>": nn.Linear(1, 1), "end": nn.ReLU()}))
    assert "&lt;b&gt;" in sl.cuts(odd, torch.ones(1))._repr_html_()


def test_depth_counts_from_inside_the_wrappers_of_peft():
    from peft import LoraConfig, get_peft_model

    plain, ids = architectures.gpt2(), torch.randint(101, (2, 6))
    expected = [list(sl.cuts(plain, ids, depth)) for depth in (1, 2)]
    model = get_peft_model(plain, LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False))
    for depth, names in enumerate(expected, 1):
        assert names
        assert list(sl.cuts(model, ids, depth)) == [f"base_model.model.{name}" for name in names]
    assert_like_eager(model, sl.stages(model, "base_model.model.transformer.h.1", ids), ids)


def test_the_public_names_stay_functions_after_their_modules_are_imported():
    importlib.import_module("splitlab.split.distributed")
    importlib.import_module("splitlab.staging.table")
    assert inspect.isfunction(sl.stages)
    assert inspect.isfunction(sl.cuts)
