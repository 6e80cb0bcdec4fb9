"""``sl.diagnose``: watch a block of code, and report when it ends."""

import sys
import threading
from contextlib import ExitStack
from types import TracebackType

from ..core.errors import SplitlabError
from .recorder import Recorder
from .report import Report
from .taps import Taps

_watching = threading.Lock()


def diagnose() -> "Diagnosis":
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
    return Diagnosis()


class Diagnosis:
    def __enter__(self) -> Report:
        if not _watching.acquire(blocking=False):
            raise SplitlabError(
                "diagnose is already watching this process. Use one of `with sl.diagnose()`, `%%diagnose` and "
                "`splitlab diagnose` at a time: remove the inner one."
            )
        with ExitStack() as undo:
            undo.callback(_watching.release)
            self._report, self._recorder = Report(), Recorder(sys._getframe(1))
            undo.enter_context(Taps(self._recorder)).install()
            self._undo = undo.pop_all()
        return self._report

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        recorder, report = self._recorder, self._report
        self._undo.close()
        recorder.guard(recorder.emit, "finish", error if isinstance(error, Exception) else None)
        report.findings, report.unseen = recorder.findings.written_out(), list(recorder.findings.unseen.values())
        report.backwards = sum(count for count, _ in recorder.backwards.values())
        report.updates, report.finished = recorder.updates, True
        recorder.close()
        if error is not None and not (isinstance(error, SystemExit) and error.code in (None, 0)):
            report.raised = type(error).__name__
            if report.findings:
                error.add_note(f"\nsplitlab.diagnose: {report}")
