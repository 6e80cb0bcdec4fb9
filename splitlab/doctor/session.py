"""``sl.diagnose``: watch a block of code, and report when it ends."""

import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ..core.errors import SplitlabError
from .recorder import Recorder
from .report import Report
from .taps import Taps

_watching = threading.Lock()


@contextmanager
def diagnose() -> Iterator[Report]:
    """Watch an unchanged training loop, and point to the lines that break it.

    The loop computes what it would without the block, bit for bit. If it raises, the same exception comes out with
    the findings added as a note. A few steps are enough for most faults.

    >>> import torch
    >>> model = torch.nn.Linear(3, 1)
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    >>> with diagnose() as report:
    ...     for _ in range(3):
    ...         model(torch.ones(3)).square().sum().backward()
    ...         optimizer.step()
    >>> [(finding.kind, finding.line, finding.parameters) for finding in report.findings]
    [('never-cleared', 3, ('model.weight', 'model.bias'))]
    """
    if not _watching.acquire(blocking=False):
        raise SplitlabError(
            "diagnose is already watching this process. Use one of `with sl.diagnose()`, `%%diagnose` and "
            "`splitlab diagnose` at a time: remove the inner one."
        )
    with ExitStack() as undo:
        undo.callback(_watching.release)
        report, recorder = Report(), Recorder(top=sys._getframe(2))
        undo.push(lambda _, error, __: _finish(recorder, report, error))
        undo.enter_context(Taps(recorder)).install()
        yield report


def _finish(recorder: Recorder, report: Report, error: BaseException | None) -> None:
    recorder.guard(recorder.emit, "finish", error if isinstance(error, Exception) else None)
    report.findings = recorder.findings.written_out(recorder.lineage.leaves)
    report.unseen = list(recorder.findings.unseen.values())
    report.backwards = sum(count for count, _ in recorder.backwards.values())
    report.updates, report.finished = recorder.updates, True
    recorder.close()
    if error is not None and not (isinstance(error, SystemExit) and error.code in (None, 0)):
        report.raised = type(error).__name__
        if report.findings:
            error.add_note(f"\nsplitlab.diagnose: {report}")
