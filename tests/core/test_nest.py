from collections import OrderedDict, defaultdict
from types import SimpleNamespace

import torch

from splitlab.core.nest import map_tensors, tensors_in
from splitlab.core.walk import walk


def test_containers_keep_their_type_and_the_original_is_untouched():
    one, untouched = torch.ones(1), ["text"]
    nest = [OrderedDict(a=one), defaultdict(list, b=one), SimpleNamespace(c=one), one.max(0), untouched]
    mapped = map_tensors(torch.neg, nest)
    assert list(map(type, mapped)) == list(map(type, nest)) and mapped[-1] is untouched
    assert [float(t) for t in tensors_in(mapped)] == [-float(t) for t in tensors_in(nest)] == [-1, -1, -1, -1, 0]


def test_a_cycle_and_a_module_are_not_entered():
    nest = [torch.ones(1), torch.nn.Linear(1, 1)]
    nest.append(nest)
    assert len(tensors_in(nest)) == 1


def test_the_walk_lists_a_deep_graph_in_forward_order():
    h = torch.ones(1, requires_grad=True)
    for _ in range(3000):
        h = h.sin() + h
    position = {node: index for index, node in enumerate(walk([h.grad_fn]))}
    assert len(position) == 6001
    assert all(position[source] < index for node, index in position.items() for source, _ in node.next_functions)
