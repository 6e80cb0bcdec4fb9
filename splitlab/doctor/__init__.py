"""diagnose: watch an unchanged training loop, and point to the line that breaks it.

::

    h = encoder(x).detach()     recording/ notes a cut at this line, with the encoder's weights behind it
    loss = head(h).sum()        ... and that the loss is computed from what came through the cut
    loss.backward()             event Backward: it reached the head's weights only, and the loss has that cut
    optimizer.step()            event Update: the optimizer also holds the encoder's weights, which have no gradient

    rules/cuts.py               a weight that should train never gets a gradient, and a cut hides it: blame the cut
    advice.toml, report.py      "No gradient gets back past this line: `.detach` hands on the values without ..."

A cut alone is no fault, and most are deliberate. So every rule starts from a symptom, and then looks for its line.

Only ``recording/`` handles tensors: it measures and doesn't judge. The rules judge, and read only the plain events of
``events.py`` and their shared ``History``, which point to the records of ``records.py``. ``session.py`` joins the two.
"""
