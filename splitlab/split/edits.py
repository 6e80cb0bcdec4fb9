"""Keeping a copy that has crossed equal to its original, when the user's code edits one of the two.

    y = layer(h)        # saves h
    h.data.sign_()      # autograd doesn't notice
    y.sum().backward()  # reads the signs

Across a cut the layer has saved a copy of ``h``. So before its backward reads that copy, a hook looks whether ``h`` has
changed, and copies it again if so.
"""

import functools
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..core.errors import SplitlabError
from ..core.internals.engine import backward_retains_graph
from ..core.internals.storages import no_torch_function, storage_of
from ..core.internals.tensors import base_of, version_of
from ..remote.crossing import copy_to, place_of
from ..remote.layout import layout_of, offset_of, pack
from ..remote.tensor import view_on
from ..remote.transfer import fingerprint, numpy_may_write_to


class Mirror:
    """Remembers ``original`` as it was when ``copy`` was made, so that `update` can give the copy later edits."""

    def __init__(self, original: Tensor, copy: Tensor, codec: str | None = None) -> None:
        self.original, self.codec = original, codec
        self.copy: Tensor | None = copy
        # `original.data = other` gives it other memory, while its earlier views keep what it has now.
        self._source = original.detach()
        self._target_storage, self._target_layout = weakref.ref(storage_of(copy)), (layout_of(copy), offset_of(copy))
        self._version, self._fingerprint = version_of(original), fingerprint(original)
        self.opposite: Mirror | None = None
        """One from ``copy`` to ``original``, which mustn't take this one's writes for the user's."""
        self._after_assignment: Mirror | None = None
        self._is_saved_again = False

    def changed_in_place(self) -> bool:
        """In the ordinary way, after which PyTorch refuses to use a tensor that it has saved."""
        return version_of(self._source) != self._version

    def reusable_copy(self) -> Tensor | None:
        """None if the original has changed. This is for forward, where the route sees a write through ``.data``."""
        edited = numpy_may_write_to(self._source) and fingerprint(self._source) != self._fingerprint
        return None if edited or self.changed_in_place() or self._was_assigned() else self.copy

    def update(self) -> None:
        """Repeat on the copy what was written or assigned through ``.data`` or NumPy."""
        if self.changed_in_place():
            return
        with no_torch_function():
            storage = self._target_storage()  # None if nothing has saved the copy.
            if storage is not None and (now := fingerprint(self._source)) != self._fingerprint:
                self._fingerprint, target = now, view_on(storage, *self._target_layout)
                pack(target).copy_(pack(self._copy_again(self._source, target)))
                if self.opposite:
                    self.opposite._fingerprint = fingerprint(target)
            self.follow_assignment()
        if self._after_assignment:
            self._after_assignment.update()

    def follow_assignment(self) -> None:
        """After ``original.data = other``, this mirror stays with the earlier memory, and a new one takes the rest."""
        if self.copy is not None and self._was_assigned():
            self.copy.data = self._copy_again(self.original, self.copy)
            later = Mirror(self.original, self.copy, self.codec)
            self.drop_graphs()
            self._after_assignment = later

    def update_in_backward(self) -> None:
        self.update()
        self._is_saved_again |= torch.is_grad_enabled()

    def drop_graphs(self) -> None:
        """From now on, follow the memory and not the tensors. A node whose hook led back to it would never be freed."""
        self.original, self.copy = self._source, None
        if self._after_assignment:
            self._after_assignment.drop_graphs()

    def _was_assigned(self) -> bool:
        now, before = ((storage_of(t), offset_of(t), t.stride()) for t in (self.original, self._source))
        return now != before

    def _copy_again(self, tensor: Tensor, outdated: Tensor) -> Tensor:
        values = copy_to(tensor, place_of(outdated), self.codec)
        # The nodes that create_graph=True makes have no hook, and may have read the copy already.
        if self._is_saved_again and not values.equal(outdated):
            raise SplitlabError(
                f"a tensor of shape {tuple(tensor.shape)} that crossed a cut was edited through .data or NumPy after "
                "a backward pass with create_graph=True had used its copy. Edit a clone, or edit it after backward."
            )
        return values


def update_before_backward(results: Iterable[Tensor], mirrors: list[Mirror]) -> None:
    """The nodes that lead to ``results`` may have saved the copies of ``mirrors``."""
    # An in-place change of a view replaces the view's own node, so its base's node gets the hook.
    for node in {base_of(result).grad_fn for result in results}:
        if node is not None and mirrors:
            node.register_prehook(functools.partial(_update_all, list(mirrors)))


def _update_all(mirrors: list[Mirror], _grads: Any) -> None:
    for mirror in mirrors:
        mirror.update_in_backward()
    if not backward_retains_graph():
        mirrors.clear()  # They are freed with what the node has saved.


class Witness:
    """Tells whether a tensor's values have been edited or replaced since now. It keeps only their memory alive."""

    def __init__(self, values: Tensor, tensor: "weakref.ref[Tensor]") -> None:
        self._values, self._tensor, self._fingerprint = values, tensor, fingerprint(values)

    def saw_an_edit(self) -> bool:
        if (tensor := self._tensor()) is not None and storage_of(tensor) is not storage_of(self._values):
            return True
        return fingerprint(self._values) != self._fingerprint


class KeptAlike:
    """A tensor and its copy, where the model's code holds both and may change either."""

    def __init__(self, original: Tensor, copy: Tensor) -> None:
        self.original, self.copy = original, copy
        self.mirrors = self._mirror_both()

    def repeat_inplace_change(self) -> None:
        """If one has been changed in place, change the other too, as part of the graph."""
        there, back = self.mirrors
        if there.changed_in_place():
            self.copy.copy_(self.original)
        elif back.changed_in_place():
            self.original.copy_(self.copy)
        else:
            return
        self.mirrors = self._mirror_both()

    def update(self) -> None:
        """Repeat any change, also one through ``.data``."""
        self.repeat_inplace_change()
        for mirror in self.mirrors:
            mirror.update()

    def follow_into_backward(self, outputs: list[Tensor]) -> None:
        """Any node up to the pass's ``outputs`` may have saved one of the two."""
        for mirror in self.mirrors:
            mirror.follow_assignment()
            mirror.drop_graphs()
        update_before_backward([*outputs, self.copy], self.mirrors)

    def _mirror_both(self) -> list[Mirror]:
        there, back = Mirror(self.original, self.copy), Mirror(self.copy.detach(), self.original)
        back.opposite = there
        return [there, back]
