"""The recorder: it follows torch's calls, and emits the events of ``events.py``.

::

    recorder.py: each torch call --+--> operations.py   its graph node, or its cut (watchers.py looks closer at some)
                                   +--> backward.py     a backward's graph and gradients (hooks.py, failures.py)
    patches.py: all else ----------+--> weights.py      what is set on weights and modules
                                   +--> steps.py        an optimizer's step

They share ``state.py``, and through it ``lineage.py`` (what is behind a tensor) and ``sites.py`` (the user's line).
``models.py`` names the weights after the user's variables, which ``variables.py`` searches.

The other files each answer one question, and can be read last:

- ``nans.py``: where did the first NaN come from?
- ``custom.py``: does a custom backward use its incoming gradient?
- ``growth.py`` and ``tracer.py``: which variable keeps old graphs alive, and which line adds to it?
- ``numbers.py`` and ``dataflow.py``: does a number from ``.item()`` come back into a loss?
"""
