"""Collects what the rules say: one finding or note a line, however many steps and parameters it touches."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core.lines import Author, Line
from ..core.text import listing
from .events import End, History
from .records import Earlier, GraphCut, Leaf, Site
from .report import Finding, RelatedLine, Report
from .source import locate, look_up

Where = Site | Earlier
Related = Mapping[str, Where | None]
_NONE: Related = {}

ADVICE: dict[str, dict[str, str]] = {
    f"{kind}.{name}": entry
    for kind, entries in tomllib.loads(Path(__file__).with_name("advice.toml").read_text(encoding="utf-8")).items()
    for name, entry in entries.items()
}
LESSONS = {key.partition(".")[0]: "08_missing_gradients" for key in ADVICE if not key.startswith("cut.")} | {
    **dict.fromkeys(["freed-graph", "growing-graph", "never-cleared", "wiped-gradient"], "03_retain_graph"),
    **dict.fromkeys(["overwritten", "autograd-error"], "01_the_graph"),
    "not-frozen": "06_train_only_the_front",
}
_SUITED = {name: key for key, entry in ADVICE.items() for name in entry.get("for", "").split()}
_STAND_IN = " This line is a stand-in: the cause ran before the block, and the source doesn't show where."
_IN_A_TRAINER = " This line is a stand-in: the cause lies in the model or the settings that the trainer was given."


def fix_for(name: str) -> str:
    """The key of the advice that suits an operation or a kind of node, or ``""``."""
    return _SUITED.get(name, "")


@dataclass
class Draft:
    """A finding whose line and parameter names are still to be looked up."""

    kind: str
    message: str
    fix: str
    mask: int
    related: Related


class Findings:
    """What the rules have said so far. A later rule reads it, so as not to report the same fault's consequences."""

    def __init__(self) -> None:
        self.explained = 0  # The leaves that already have a finding.
        self.kinds: set[str] = set()
        self.blamed: set[GraphCut] = set()
        self._drafts: dict[tuple[Where, bool], Draft] = {}

    def say(
        self, key: str, where: Where, mask: int = 0, related: Related = _NONE, note: bool = False, **fields: Any
    ) -> None:
        """Give ``key``'s advice, or the fix of the entry ``fix=``. A ``note`` is for what may well be meant."""
        kind, fix = key.partition(".")[0], ADVICE[fields.get("fix") or key]["fix"]
        draft = Draft(kind, ADVICE[key]["message"].format(**fields), fix, 0, related)
        self._drafts.setdefault((where, note), draft).mask |= mask
        if not note:
            self.explained |= mask
            self.kinds.add(kind)

    def blame(self, key: str, cut: GraphCut, mask: int, related: Related = _NONE) -> None:
        """Say ``key`` at a cut, with its cause and its fix."""
        by_a_setting = cut.how == "function" and cut.site.author is Author.LIBRARY
        where = Earlier("gradient_checkpointing", cut.site) if by_a_setting else cut.site
        cause = ADVICE[f"cut.{cut.how}"]["message"].format(op=cut.op)
        self.blamed.add(cut)
        self.say(key, where, mask, related, cause=cause, fix=f"cut.{cut.how}")

    def fill_in(self, report: Report, end: End, history: History) -> None:
        """Parameters get their names last, since a later search may know better ones."""
        leaves = end.leaves
        # A line such as `trainer.train()` has both the backward and the step inside it.
        trainers = {(at.file, at.line) for leaf in leaves if (at := leaf.last) and at.author is Author.LIBRARY}
        trainers &= {(at.file, at.line) for leaf in leaves if leaf.optimizer and (at := leaf.optimizer.last)}
        report.checked, report.unchecked = _coverage(leaves, history)
        by_line: dict[Line, tuple[Draft, bool]] = {}
        for (where, note), draft in sorted(self._drafts.items(), key=lambda item: item[0][1]):
            if not (note and draft.mask and not draft.mask & ~self.explained):
                line, caveat = _resolve(where, trainers)
                draft.message += caveat
                by_line.setdefault(line, (draft, note))[0].mask |= draft.mask
        for line, (draft, note) in by_line.items():
            names = tuple(dict.fromkeys(str(leaf) for leaf in leaves if leaf.bit & draft.mask))
            lesson, related, short = LESSONS[draft.kind], _related(draft, line), _in_short(names, leaves)
            finding = Finding(draft.kind, *line, draft.message, draft.fix, names, lesson, related, short)
            (report.notes if note else report.findings).append(finding)


def _resolve(where: Where, trainers: set[tuple[str, int]]) -> tuple[Line, str]:
    """The line to show, and what to add to the message if it only stands in for the guilty one."""
    if isinstance(where, Earlier) and (line := look_up(where)):
        return line, ""
    site = where.stand_in if isinstance(where, Earlier) else where
    return locate(site), _IN_A_TRAINER if (site.file, site.line) in trainers else "" if site is where else _STAND_IN


def _related(draft: Draft, own: Line) -> tuple[RelatedLine, ...]:
    """Each line other than the finding's ``own``, once, with the first thing that is said about it."""
    lines: dict[Line | None, str] = {}
    for why, where in draft.related.items():
        lines.setdefault(look_up(where) if isinstance(where, Earlier) else locate(where) if where else None, why)
    return tuple(RelatedLine(*line, why) for line, why in lines.items() if line and line != own)


def _coverage(every: list[Leaf], history: History) -> tuple[list[str], list[str]]:
    """What a report without findings vouches for, and what it doesn't."""
    leaves = [leaf for leaf in every if leaf.optimizer or (leaf.is_parameter and leaf.backwards)]
    reached = [leaf for leaf in leaves if leaf.backwards or leaf.given]
    updated = [leaf for leaf in reached if leaf.stepped or leaf.changed]
    checked = ["the graph behind each loss", f"the gradients of {len(reached):,} weights"] if history.backwards else []
    checked += [f"the updates of {len(updated):,}", "clearing, clipping and modes"] if updated else []
    gaps = {
        "which no backward reached": [
            leaf for leaf in leaves if leaf.requires_grad and not (leaf.backwards or leaf.given)
        ],
        "whose gradient was always zero": [leaf for leaf in reached if leaf.zeros and not leaf.signal],
        "whose numbers can't be read here": [leaf for leaf in reached if leaf.unread],
        "which no step was seen to update": [leaf for leaf in reached if not (leaf.stepped or leaf.changed)],
    }
    unchecked = [f"{listing(dict.fromkeys(map(str, gap)), 3)}, {why}" for why, gap in gaps.items() if gap]
    unchecked += ["faults that take three updates to show"] if 0 < history.updates < 3 else []
    return checked, [*unchecked, "the data, and whether the loss is the one that you mean"]


def _in_short(names: tuple[str, ...], leaves: list[Leaf]) -> str:
    """Too many to list go by the name of their module, if they are the whole of it."""
    module = names[0] if len(names) > 6 else ""
    while module := module.rpartition(".")[0]:
        if {leaf.name for leaf in leaves if leaf.name.startswith(f"{module}.")} == set(names):
            return f"all {len(names):,} of {module}"
    return listing(names, 6)
