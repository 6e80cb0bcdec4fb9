"""``sl.diagnose``: watch a block of code, and report when it ends."""

import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ..core.errors import SplitlabError
from .events import History
from .findings import Findings
from .recording.patches import Patches
from .recording.recorder import Recorder
from .recording.state import State
from .report import RelatedLine, Report
from .rules import listeners
from .source import locate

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
        report, findings, history = Report(), Findings(), History()
        recorder = Recorder(State(sys._getframe(2), history, listeners(findings, history)))
        undo.push(lambda _, error, __: _finish(recorder, findings, report, error))
        undo.enter_context(Patches(recorder)).install()
        yield report


def _finish(recorder: Recorder, findings: Findings, report: Report, error: BaseException | None) -> None:
    state = recorder.state
    if end := state.guard(recorder.finish, error):
        state.guard(findings.fill_in, report, end, state.history)
    unseen = {locate(site): reason for site, reason in state.unseen.items()}
    report.unseen = [RelatedLine(*line, reason) for line, reason in unseen.items()]
    report.backwards, report.updates, report.finished = state.history.backwards, state.history.updates, True
    state.close()
    if error is not None and not (isinstance(error, SystemExit) and error.code in (None, 0)):
        report.raised = type(error).__name__
        if report.findings:
            error.add_note(f"\nsplitlab.diagnose: {report}")
