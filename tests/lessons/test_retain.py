import itertools

import pytest
import torch
import torch.nn.functional as F

from splitlab.course.lessons import retain


@pytest.mark.parametrize("switches", list(itertools.product([False, True], repeat=4)), ids=str)
def test_the_verdict_for_every_setting_of_the_switches(switches):
    retained, keep, detach, _ = switches
    title = retain.draw(*switches).axes[0].get_title(loc="left")
    if not retained:
        assert title.startswith("Flat" if detach else "Step 2 raises")
    else:
        assert title.startswith("Memory grows" if keep or not detach else "Flat")


def test_a_checkpoint_slows_the_growth():
    plain, light = (retain.run_loop(True, True, True, checkpointed)[0] for checkpointed in (False, True))
    assert light.end < plain.end / 2


def test_a_switch_redraws_and_leaves_the_random_stream_alone():
    state = torch.get_rng_state()
    explorer = retain.explorer()
    explorer.controls["detach"].value = True
    assert explorer.status.value == "" and explorer.image.value != explorer.still
    assert retain.opening().png()
    assert torch.equal(torch.get_rng_state(), state)


def windows(carry, every_step=lambda state: state, retain_graph=False):
    def truncated(cell, sequence, window):
        state = torch.zeros(sequence.shape[1], cell.hidden_size)
        for part in sequence.split(window):
            state, loss = carry(state), 0
            for x in part:
                state = cell(x, every_step(state))
                loss = loss + state.square().sum()
            loss.backward(retain_graph=retain_graph)

    return truncated


def equal_weights(model, x, y, size):
    for x_rows, y_rows in zip(pieces := x.split(size), y.split(size), strict=True):
        (F.mse_loss(model(x_rows), y_rows) / len(pieces)).backward()


@pytest.mark.parametrize(
    ("checker", "answer", "hint"),
    [
        ("evaluate", lambda model, batches: sum(F.mse_loss(model(x), y) for x, y in batches) / len(batches), "grows"),
        ("evaluate", lambda model, batches: 0.0, "mean"),
        ("truncated", windows(lambda state: state, retain_graph=True), "back to the start"),
        ("truncated", windows(torch.detach, torch.detach), "window of 1"),
        ("truncated", windows(torch.zeros_like), "Keep the state's values"),
        ("accumulate", equal_weights, "share of the rows"),
        ("accumulate", lambda model, x, y, size: F.mse_loss(model(x), y).backward(), "budget"),
        ("accumulate", lambda model, x, y, size: None, "no gradients"),
    ],
)
def test_a_wrong_answer_gets_its_hint(checker, answer, hint):
    verdict = getattr(retain, f"check_{checker}")(answer)
    assert verdict.status == "wrong" and hint in verdict.message, verdict
