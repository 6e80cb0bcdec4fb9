import pytest
import torch

from splitlab.core.contents import checksum


def test_two_changes_that_cancel_in_a_sum_are_noticed():
    counts = torch.arange(1000)
    before = checksum(counts)
    counts[0] += 1
    counts[1] -= 1
    assert checksum(counts) != before


@pytest.mark.parametrize("change", [torch.Tensor.neg_, lambda t: t.copy_(t.flip(0)), lambda t: t[-1, -1].add_(1e-3)])
def test_a_change_of_a_large_tensor_is_noticed(change):
    weight = torch.randn(300, 301)
    before = checksum(weight)
    assert checksum(weight.clone()) == before
    change(weight)
    assert checksum(weight) != before
