"""Cutting an unmodified model into stages: each stage calls the model's own ``forward``, and computes only its part.

    def forward(self, x):       the first stage             the second stage
        n = len(x)              runs it, and notes 8        reads 8 from the notes
        skip = self.a(x)        runs it                     gets a placeholder, a tensor without data
        h = self.b(skip)        runs it, and stops          gets a placeholder
        ---- the cut ----       returns (h, skip, notes)    h and skip become the tensors that crossed
        return self.c(h) + skip / n                         runs it

So a later stage *replays* the Python before its cut, to arrive there with the same variables. A replay skips a
submodule that only returns a result. It *enters* one that holds a cut, or that also hands something out in another way.

    stages.py, table.py     ``sl.stages`` and ``sl.cuts``
    stage_pass.py           the picture above, with intercept.py and placeholder.py
    stage_notes.py          what crosses a cut, with encoding.py
    trace.py, planning.py   one whole pass shows which tensors must cross, and which weights each stage uses
    verify.py               the stages must then do what the model does, or the cut is refused
    stores.py               a block that stores a value for later code is entered
    rollback.py             those extra passes leave nothing behind
    reach.py                the Python objects that both of those look at
    partition.py            traces again in each new situation (situation.py)
    stage.py                a stage as an ``nn.Module``, with its own weights, mode and copies
    sequential.py           an ``nn.Sequential`` needs none of this: it is sliced
    pipeline.py             a stage on each rank of torchrun, with messages.py, tied.py and joined_loss.py
"""
