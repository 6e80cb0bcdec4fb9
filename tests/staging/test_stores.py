"""A value that a block stores for later code is never read stale, even if it stood there when the model was cut."""

import operator
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import splitlab as sl
from tests.staging import settings
from tests.staging.test_python import mid_expression, net, rows
from tests.staging.zoo import assert_like_eager, chained, sent

LAST = 1


class Tracker:
    def __init__(self):
        self.last = 1

    def keep(self, value):
        self.last = value


class Slotted:
    __slots__ = ("last",)


def by_key(block, value):
    block.notes["last"] = value


def by_computed_key(block, value):
    block.notes[next(iter(block.notes))] = value


def by_update(block, value):
    block.notes.update(last=value)


def by_setitem(block, value):
    operator.setitem(block.notes, "last", value)


def in_a_list(block, value):
    block.history[0] = value


def in_a_namespace(block, value):
    block.config.last = value


def by_setattr(block, value):
    setattr(block.config, "last", value)  # noqa: B010


def by_setattr_of_a_computed_name(block, value):
    setattr(block.config, block.field, value)


def by_a_method(block, value):
    block.tracker.keep(value)


def in_vars(block, value):
    vars(block)["last"] = value


def in_a_global(block, value):
    global LAST
    LAST = value


def on_the_class(block, value):
    type(block).shared = value


def closure():
    last = 1

    def in_a_closure(block, value):
        nonlocal last
        last = value

    return in_a_closure, lambda block: last


in_a_closure, from_the_closure = closure()


def through_a_helper(block, value):
    put(block.notes, "last", value)


def put(table, key, value):
    table[key] = value


def in_a_tuple(block, value):
    block.notes["pair"] = (value, value)


def on_a_rare_branch(block, value):
    if not value:
        block.last = value


def by_a_method_on_a_rare_branch(block, value):
    if not value:
        block.tracker.keep(value)


def in_an_imported_module(block, value):
    settings.last = value


def in_a_module_that_it_imports(block, value):
    import tests.staging.settings

    tests.staging.settings.last = value


def by_an_imported_function(block, value):
    settings.keep(value)


def in_an_array(block, value):
    np.copyto(block.array, value)


def in_a_set(block, value):
    (block.flags.add if value else block.flags.discard)("positive")


def in_a_slot(block, value):
    block.slotted.last = value


def in_a_new_attribute_on_a_rare_branch(block, value):
    if not value:
        block.new = value


def in_a_new_item_on_a_rare_branch(block, value):
    if not value:
        block.notes["new"] = value


def by_append_on_a_rare_branch(block, value):
    if not value:
        block.history.append(value)


RARE = (
    on_a_rare_branch,
    by_a_method_on_a_rare_branch,
    in_a_new_attribute_on_a_rare_branch,
    in_a_new_item_on_a_rare_branch,
    by_append_on_a_rare_branch,
)
STORES = {
    in_an_imported_module: lambda block: settings.last,
    in_a_module_that_it_imports: lambda block: settings.last,
    by_an_imported_function: lambda block: settings.kept(),
    in_an_array: lambda block: int(block.same_array[0]),
    in_a_set: lambda block: len(block.flags),
    in_a_slot: lambda block: block.slotted.last,
    in_a_new_attribute_on_a_rare_branch: lambda block: getattr(block, "new", 1),
    in_a_new_item_on_a_rare_branch: lambda block: block.notes.get("new", 1),
    by_append_on_a_rare_branch: lambda block: block.history[-1],
    by_a_method_on_a_rare_branch: lambda block: block.tracker.last,
    by_key: lambda block: block.notes["last"],
    by_computed_key: lambda block: block.notes["last"],
    by_update: lambda block: block.notes["last"],
    by_setitem: lambda block: block.notes["last"],
    in_a_list: lambda block: block.history[0],
    in_a_namespace: lambda block: block.config.last,
    by_setattr: lambda block: block.config.last,
    by_setattr_of_a_computed_name: lambda block: block.config.last,
    by_a_method: lambda block: block.tracker.last,
    in_vars: lambda block: block.last,
    in_a_global: lambda block: LAST,
    on_the_class: lambda block: block.shared,
    in_a_closure: from_the_closure,
    through_a_helper: lambda block: block.notes["last"],
    in_a_tuple: lambda block: block.notes["pair"][0],
    on_a_rare_branch: lambda block: block.last,
}


def storing_model(store, use=lambda self, out, last: out * (1 + last), kind=int):
    class Storing(nn.Linear):
        shared = 1

        def forward(self, x):
            store(self, kind(x.sum() > 0))
            return super().forward(x)

    block, read = Storing(4, 4), STORES[store]
    block.notes, block.history, block.tracker = {"last": 1, "pair": (1, 1)}, [1], Tracker()
    block.config, block.last = types.SimpleNamespace(last=1), 1
    block.array = block.same_array = np.ones(1)
    block.flags, block.slotted = {"positive"}, Slotted()
    block.slotted.last, block.field = 1, "last"
    model = net(lambda self, x: use(self, self.c(self.b(self.a(x))), read(self.a)), a=block)
    model.gate = nn.Parameter(torch.zeros(()))
    return model


@pytest.mark.parametrize("at", ["b", ["a", "b"]])
@pytest.mark.parametrize("store", STORES)
def test_a_copy_of_the_last_stage_reads_what_the_block_stored(store, at):
    model, x = storing_model(store), rows().abs()
    model(x)
    *early, last = sl.stages(model, at, x)
    stages = [*early, sent(last)[0]]
    for batch in x, -x, -x:
        expected = model(batch)
        assert torch.equal(chained(stages, batch), expected)


@pytest.mark.parametrize("kind", [int, float, bool])
@pytest.mark.parametrize("store", [store for store in STORES if store not in RARE])
def test_each_of_several_outstanding_passes_reads_its_own_value(store, kind):
    model = storing_model(store, lambda self, out, last: out * 2 if last else out, kind)
    batches = [rows().abs(), -rows().abs(), rows().abs(), -rows().abs()]
    model(batches[0])
    front, back = sl.stages(model, "b", batches[0])
    outputs = [back(crossing) for crossing in [front(x) for x in batches]]
    assert all(torch.equal(out, model(x)) for out, x in zip(outputs, batches, strict=True))


@pytest.mark.parametrize("store", [store for store in STORES if store not in RARE])
def test_a_read_on_a_branch_that_the_example_does_not_take(store):
    read = STORES[store]

    def forward(self, x):
        out = self.c(self.b(self.a(x)))
        return out * (1 + read(self.a)) if x[0, 0] < 0 else out

    model, batches = net(forward, a=storing_model(store).a), [-rows().abs(), rows().abs()]
    front, back = sl.stages(model, "b", batches[1])
    outputs = [back(crossing) for crossing in [front(x) for x in batches]]
    assert all(torch.equal(out, model(x)) for out, x in zip(outputs, batches, strict=True))


@pytest.mark.parametrize("before", [0, 1])
def test_a_closed_gate_does_not_hide_the_read(before):
    model, x = storing_model(by_key, lambda self, out, last: out + self.gate * last), rows().abs()
    model.a.notes["last"] = before
    front, back = sl.stages(model, "b", x)
    assert model.a.notes == {"last": before, "pair": (1, 1)}
    model.gate.data.fill_(1)
    back = sent(back)[0]
    for batch in x, -x:
        assert torch.equal(back(front(batch)), model(batch))


def test_a_block_that_stores_and_cannot_be_replayed_is_refused():
    model, x = storing_model(by_key, kind=lambda flag: int(flag.numpy())), rows().abs()
    with pytest.raises(sl.SplitlabError, match=r"'a' may store a value that is read after the cut"):
        sl.stages(model, "b", x)
    assert model.a.notes["last"] == 1


def test_a_hook_that_only_keeps_a_log_runs_once_in_each_pass(capsys):
    model, log = net(mid_expression), {"calls": 0, "mean": 0.0}

    def hook(module, inputs, output):
        log["calls"] += 1
        log["mean"] = float(output.detach().numpy().mean())
        print("logged")

    for layer in model.children():
        layer.register_forward_hook(hook)
    stages = sl.stages(model, "b", rows())
    capsys.readouterr()
    chained(stages, rows())
    assert (capsys.readouterr().out, log["calls"]) == ("logged\n" * 3, 3)


def running_mean(log, values):
    log.mean = 0.9 * log.mean + 0.1 * float(values.mean())


def every_tenth(log, values):
    log.calls += 1
    if log.calls % 10 == 0:
        log.mean = float(values.mean())


def the_last_ten(log, values):
    log.history.append(values)
    if len(log.history) > 10:
        log.history.pop(0)


def histogram(log, values):
    np.add(log.counts, np.histogram(values, 10)[0], out=log.counts)


@pytest.mark.parametrize("keep", [running_mean, every_tenth, the_last_ten, histogram])
def test_a_hook_may_read_the_log_that_it_keeps(keep, capsys):
    model, x = net(mid_expression), rows()
    log = types.SimpleNamespace(mean=0.0, calls=0, history=[], counts=np.zeros(10))

    def hook(module, inputs, output):
        keep(log, output.detach().numpy())
        print("logged")

    for layer in model.children():
        layer.register_forward_hook(hook)
    stages, expected = sl.stages(model, "b", x), model(x)
    capsys.readouterr()
    assert torch.equal(chained(stages, x), expected)
    assert capsys.readouterr().out == "logged\n" * 3


def test_cutting_leaves_an_array_that_a_hook_fills_as_it_was():
    model, counts = net(mid_expression), np.zeros(1)

    def count(*_):
        counts[0] += 1

    model.a.register_forward_hook(count)
    stages = sl.stages(model, "b", rows())
    assert counts[0] == 0
    chained(stages, rows())
    assert counts[0] == 1


def counting_in_an_array(after_the_cut):
    def forward(self, x):
        self.counts[0] += 1
        h = self.b(self.a(x))
        self.counts[after_the_cut] += 1
        return self.c(h)

    model = net(forward)
    model.counts = np.zeros(2)
    return model


def test_a_replay_does_not_count_twice_in_an_array():
    model = counting_in_an_array(after_the_cut=1)
    chained(sl.stages(model, "b", rows()), rows())
    assert model.counts.tolist() == [1, 1]


def test_counting_in_one_element_on_both_sides_of_the_cut_is_refused():
    model = counting_in_an_array(after_the_cut=0)
    with pytest.raises(sl.SplitlabError, match="a list, a counter or a generator"):
        sl.stages(model, "b", rows())
    assert model.counts.tolist() == [0, 0]


def test_a_hook_that_steers_by_a_stored_value_gets_that_of_its_own_pass():
    model, log = net(mid_expression), {"sign": 1}
    model.a.register_forward_hook(lambda _, inputs, out: log.update(sign=int(inputs[0].sum() > 0)))
    model.c.register_forward_hook(lambda _, inputs, out: out * (1 + log["sign"]))
    batches = [-rows().abs(), rows().abs()]
    front, back = sl.stages(model, "b", batches[1])
    outputs = [back(crossing) for crossing in [front(x) for x in batches]]
    assert all(torch.equal(out, model(x)) for out, x in zip(outputs, batches, strict=True))


@pytest.mark.parametrize("family", ["GPT2", "Llama", "Qwen2", "Mistral"])
def test_blocks_that_only_read_their_config_are_still_skipped(family):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 16}
    config = getattr(transformers, f"{family}Config")(vocab_size=20, num_hidden_layers=3, **sizes)
    model, blocks = transformers.AutoModel.from_config(config), "h" if family == "GPT2" else "layers"
    front, _ = sl.stages(model, f"{blocks}.1", {"input_ids": torch.randint(20, (2, 5)), "use_cache": False})
    assert not [name for name in front.stages_model.plan.entered if name.startswith(blocks)]


def checkpointed(block):
    return net(lambda self, x: checkpoint(self.a, x, use_reentrant=False), a=block)


@pytest.mark.parametrize("wrap", [lambda block: torch.compile(block, backend="eager"), checkpointed])
def test_a_block_that_only_seems_to_store_is_cut_exactly(wrap):
    class Masking(nn.Linear):
        def forward(self, x):
            out = super().forward(x)
            out[:, self.columns[0]] = 0
            return out

    block, x = Masking(4, 4), rows()
    block.columns = [2]
    model = net(lambda self, x: self.c(self.b(self.a(x))) * block.columns[0], a=wrap(block))
    assert_like_eager(model, sl.stages(model, "b", x), x)


def test_a_counter_on_the_class_that_no_later_code_reads_counts_once():
    class Counting(nn.Linear):
        calls = 0

        def forward(self, x):
            Counting.calls += 1
            return super().forward(x)

    stages = sl.stages(net(mid_expression, a=Counting(4, 4)), "b", rows())
    Counting.calls = 0
    chained(stages, rows())
    assert Counting.calls == 1
