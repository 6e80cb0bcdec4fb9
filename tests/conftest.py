import pytest
import torch

import splitlab as sl


@pytest.fixture(autouse=True)
def seeded():
    """One seed, and one thread like a worker's: the thread count changes the order of float sums."""
    torch.manual_seed(0)
    torch.set_num_threads(1)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    return request.param


@pytest.fixture(scope="session")
def worker():
    with sl.spawn() as worker:
        yield worker


@pytest.fixture(scope="session")
def second_worker():
    with sl.spawn() as worker:
        yield worker
