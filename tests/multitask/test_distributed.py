import subprocess
import sys
from pathlib import Path

import pytest
import torch
from pytest import approx

from tests.multitask.ranks import CASES, STEPS, build, half, named
from tests.oracle import assert_same


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder, root = tmp_path_factory.mktemp("ranks"), Path(__file__).parents[2]
    command = [sys.executable, "-m", "tests.multitask.ranks"]
    processes = [subprocess.Popen([*command, str(rank), str(folder)], cwd=root) for rank in range(2)]
    try:
        assert [process.wait(timeout=120) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.filterwarnings("ignore:the loss or gradient")
@pytest.mark.parametrize("case", CASES)
def test_two_ranks_stay_identical_and_train_like_one_process(results, case):
    model, gradnorm, optimizer = build(case)
    for number in range(STEPS):
        optimizer.zero_grad()
        halves = [named(case, model(half(number, rank)), number, rank) for rank in range(2)]
        gradnorm.backward({name: sum(losses.get(name, 0) for losses in halves) / 2 for name in "abc"})
        optimizer.step()

    first, second = (result[case] for result in results)
    assert first["weights"] == second["weights"] == approx(gradnorm.weights, rel=1e-9)
    assert first["norms"] == approx(gradnorm.history[-1].norms, rel=1e-9)
    assert_same(first["model"], second["model"])
    assert_same(first["model"], model.state_dict(), tol=1e-9)


def test_ranks_with_different_models_are_refused_unless_a_group_is_given(results):
    first, second = results
    assert first["different"] == second["different"] and "group=False" in first["different"]
    assert first["alone"] != second["alone"] and len(first["alone"]) == 3
    assert first["named"] == second["named"] and len(first["named"]) == 3


def test_fsdp_is_refused(results):
    assert all("`shared` is sharded" in result["sharded"] for result in results)


def test_a_state_that_only_one_rank_loaded_is_refused(results):
    assert all("load the state on all" in result["half loaded"] for result in results)
