"""Cutting an unmodified model into stages. Start reading at ``partition``, which gives the stages for each input.

An ``nn.Sequential`` is sliced (``chain``). Any other model is never turned into a graph: each stage calls the model's
own ``forward``. The first stage stops it at the cut. A later stage first *replays* the part before its cut, so that
Python arrives there with the same variables (``run``).

- In a replay no operation runs, and tensors are *ghosts*, which have no data. At the cut, the ghosts of the tensors
  that crossed become real, and the model goes on as in eager.
- What Python asks of a ghost, such as its shape, is answered from the *notes*, which the earlier stage wrote
  (``recorder``) and which cross with the tensors.
- A replay skips a *closed* module, and takes its result from the notes. It runs the Python of an *opened* one: one that
  holds a cut, or that *leaks*, which is to do more than return a result.
- One whole forward pass is watched (``survey``) to learn which tensors must cross, what to open, and which weights each
  stage uses. That goes into the ``plan``, and the stages are checked against the model (``rehearsal``). The ``guard``
  says when this has to be done again.
"""
