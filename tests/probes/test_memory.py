import subprocess
import sys
import threading

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import splitlab as sl
from splitlab.course.models import lenet
from tests.oracle import assert_same_grads

MB = 1_000_000


def megabytes(count, **options):
    return torch.ones(count * MB // 4, **options)


def test_it_counts_what_is_live_and_each_storage_once(device):
    with sl.track_memory() as memory:
        a = megabytes(4, device=device)
        views = [a[:10], a.view(2, -1), a.detach()]
        memory.mark("views")
        b = a + 1
        del b
        memory.mark("freed")
    assert memory.device == views[0].device
    assert [mark.op for mark in memory.marks] == ["views", "freed"]
    measured = [mark.bytes for mark in memory.marks] + [memory.peak, memory.end]
    assert measured == pytest.approx([4 * MB, 4 * MB, 8 * MB, 4 * MB], rel=0.06 if device == "cuda" else 1e-4)


@pytest.mark.parametrize("seed", range(5))
def test_it_agrees_with_a_ledger_kept_by_hand(seed):
    generator = torch.Generator().manual_seed(seed)
    sizes = torch.randint(1, 50_000, (60,), generator=generator).tolist()
    held, ledger = {}, []
    with sl.track_memory() as memory:
        for size in sizes:
            held.pop(size % 7, None)
            held[size % 7] = torch.empty(size, dtype=torch.uint8)
            ledger.append(sum(tensor.nbytes for tensor in held.values()))
            memory.mark(size)
    assert [mark.bytes for mark in memory.marks] == ledger
    assert (memory.peak, memory.end) == (max(ledger), ledger[-1])


def test_tensors_from_before_the_block_are_left_out_and_nothing_is_printed(capfd):
    with sl.track_memory():
        tracked_before = megabytes(3)
    older = [torch.ones(1) for _ in range(1001)]
    with sl.track_memory() as memory:
        del tracked_before, older
        megabytes(1)
    assert (memory.peak, memory.end, min(sample.bytes for sample in memory.samples)) == (MB, 0, 0)
    assert capfd.readouterr() == ("", "")


def test_forward_backward_and_the_optimizer_are_told_apart(device):
    w = megabytes(1, device=device, requires_grad=True)
    optimizer = torch.optim.Adam([w])
    with sl.track_memory() as memory:
        w.exp().exp().sum().backward()
        optimizer.step()
    assert list(memory.peaks) == ["forward", "backward", "optimizer"]
    assert memory.after_forward == pytest.approx(2 * MB, rel=0.01)
    assert memory.peaks["backward"] == pytest.approx(3 * MB, rel=0.01)
    assert memory.end == pytest.approx(3 * MB, rel=0.01)  # The gradient and Adam's two moments.


def test_a_checkpoints_recomputation_counts_as_backward():
    w = megabytes(1, requires_grad=True)
    with sl.track_memory() as memory, torch.profiler.record_function("step"):
        checkpoint(lambda t: t.exp().exp().exp().sum(), w, use_reentrant=False).backward()
    assert memory.after_forward < MB / 10
    assert memory.at_peak.phase == "backward"


def test_a_backward_inside_an_optimizers_closure_counts_as_backward():
    w = megabytes(1, requires_grad=True)
    with sl.track_memory() as memory:
        torch.optim.Adam([w]).step(lambda: w.exp().sum().backward())
    assert memory.peaks["backward"] == pytest.approx(2 * MB, rel=0.01)
    assert memory.at_peak.phase == "optimizer"


def test_tracking_changes_no_number():
    model, reference, x = lenet(), lenet(), torch.randn(4, 1, 28, 28)
    reference.load_state_dict(model.state_dict())
    with sl.track_memory():
        model(x).sum().backward()
    reference(x).sum().backward()
    assert_same_grads(model, reference)


def test_after_an_error_the_result_is_there_and_tracking_works_again():
    with pytest.raises(KeyError), sl.track_memory() as memory:
        megabytes(2)
        raise KeyError
    with sl.track_memory() as empty:
        pass
    assert (memory.peak, empty.peak, empty.end) == (2 * MB, 0, 0)
    assert empty.plot().png()


def test_it_refuses_a_second_profiler_and_keeps_the_first():
    errors = []

    def second():
        with pytest.raises(sl.SplitlabError, match="one at a time") as error, sl.track_memory():
            pass
        errors.append(error)

    with sl.track_memory() as memory:
        second()
        thread = threading.Thread(target=second)
        thread.start()
        thread.join()
        megabytes(1)
    with torch.profiler.profile():
        second()
    assert (len(errors), memory.peak) == (3, MB)


def test_reading_too_early_and_marking_too_late_are_refused():
    with sl.track_memory() as memory, pytest.raises(sl.SplitlabError, match="still open"):
        _ = memory.peak
    with pytest.raises(sl.SplitlabError, match="has ended"):
        memory.mark("late")


def test_the_plot_shows_each_phase_and_keeps_labels_as_text():
    layer = nn.Linear(100, 100)
    with sl.track_memory() as memory:
        loss = layer(torch.ones(50, 100)).tanh().sum()
        memory.mark("$\\nonsense$")
        loss.backward()
    plot = memory.plot()
    assert plot.png()
    assert [text.get_text() for text in plot.axes[0].get_legend().get_texts()] == ["forward", "backward"]


REAL = """
import re, torch, splitlab as sl
from torch import nn
torch.set_num_threads(1)
def resident(field):
    return 1024 * int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
model = nn.Sequential(*[layer for _ in range(6) for layer in (nn.Conv2d(16, 16, 3, padding=1), nn.Tanh())])
x = torch.randn(16, 16, 128, 128)
with sl.track_memory():
    model(x[:2]).sum().backward()
before = resident("VmRSS")
with sl.track_memory() as memory:
    model(x).sum().backward()
print(memory.peak, resident("VmHWM") - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_peak_is_what_the_process_really_took(monkeypatch):
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")  # A freed tensor then goes straight back to the system.
    output = subprocess.run([sys.executable, "-c", REAL], capture_output=True, text=True, check=True).stdout
    tracked, real = map(int, output.split())
    assert tracked > 100 * MB
    assert tracked == pytest.approx(real, rel=0.05)
