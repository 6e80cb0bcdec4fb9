import random

import numpy as np
import pytest
import torch

from splitlab.core.streams import read_streams, streams_kept, write_streams

DRAWS = [
    random.random,
    lambda: random.gauss(0, 1),  # Every second one comes from a cache, and moves nothing else.
    np.random.rand,
    np.random.randn,
    lambda: np.random.randint(2),
    lambda: torch.rand(()).item(),
]


@pytest.fixture(params=[np.random.MT19937, np.random.PCG64])
def any_bit_generator(request):
    with streams_kept():
        np.random.set_bit_generator(request.param(0))
        yield


@pytest.mark.parametrize("seed", range(3))
def test_every_draw_shows_and_can_be_repeated(seed, any_bit_generator):
    for draw in random.Random(seed).choices(DRAWS, k=100):
        before = read_streams()
        assert read_streams() == before
        first = draw()
        after = read_streams()
        assert after != before
        write_streams(before)
        assert draw() == first and read_streams() == after


def test_a_block_that_reseeds_and_raises_uses_up_nothing():
    with streams_kept():
        expected = [draw() for draw in DRAWS]
    with pytest.raises(ZeroDivisionError), streams_kept():
        random.seed(1), np.random.seed(1), torch.manual_seed(1), 1 / 0
    assert [draw() for draw in DRAWS] == expected
