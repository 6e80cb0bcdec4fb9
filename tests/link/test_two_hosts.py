"""Two network namespaces with a 20 Mbit/s link between them. The client is this file, run as a script."""

import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import splitlab as sl
from tests.link.hosts import ADDRESSES, listening, two_hosts, why_no_namespaces
from tests.oracle import assert_same_state
from tests.split.training import Plain, adam, batch, mlp, split_of, train_both


def client(address, key):
    torch.set_num_threads(1)
    model, (x, y) = mlp(), batch()
    plain = Plain(model, optimizer=adam)
    with sl.connect(address, key=key) as worker:
        # One message that takes longer than the silence that counts as a lost worker.
        start = time.monotonic()
        assert worker.run(len, torch.zeros(25_000_000, dtype=torch.uint8)) == 25_000_000
        assert time.monotonic() - start > 9.5
        with split_of(model, "cpu", worker, optimizer=adam, snapshot_share=0) as split:
            train_both(split, plain, 10)
            split.sync()
            split.step(x, y)
            subprocess.run(["ip", "link", "set", "wire", "down"], check=True)
            start = time.monotonic()
            with pytest.raises(sl.WorkerLost, match="left at step 10 of the 11"):
                split.step(x, y)
            assert time.monotonic() - start < 10
    assert_same_state(model, plain.model)


def test_training_a_long_transfer_and_a_cut_link():
    if reason := why_no_namespaces():
        pytest.skip(reason)
    with two_hosts("20mbit") as (here, there), listening(f"--listen={ADDRESSES[1]}:7733", inside=there) as (_, *login):
        command = [*here, sys.executable, "-m", "tests.link.test_two_hosts", *login]
        result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=180)
    assert result.returncode == 0, result.stderr


if __name__ == "__main__":
    client(*sys.argv[1:])
