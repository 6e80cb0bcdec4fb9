"""Cutting an unmodified model into stages.

An ``nn.Sequential`` is sliced (``chain``). Any other model is never turned into a graph: each stage calls the model's
own ``forward``. The first stage stops it at the cut. A later stage first replays the part before its cut, in which
tensors are ghosts and no operation runs, so that Python arrives at the cut with the same variables. There the ghosts
of the tensors that crossed become real, and the model goes on as in eager (``run``).

To know which tensors must cross and which weights each stage uses, one whole forward pass is watched (``survey``),
the findings go into a ``plan``, and the stages are checked against that pass (``rehearsal``).
"""
