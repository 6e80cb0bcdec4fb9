"""Collects what the rules say: one finding a line, however many steps and parameters it touches."""

import dataclasses
import linecache
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from ..core.text import listing
from .facts import Leaf
from .report import Finding, Place
from .sites import Site

LESSONS = {
    "cut-graph": "08_missing_gradients",
    "dead-term": "08_missing_gradients",
    "zero-gradient": "08_missing_gradients",
    "never-updated": "08_missing_gradients",
    "not-frozen": "06_train_only_the_front",
    "freed-graph": "03_retain_graph",
    "overwritten": "01_the_graph",
    "growing-graph": "03_retain_graph",
    "never-cleared": "03_retain_graph",
    "wiped-gradient": "03_retain_graph",
    "non-finite": "08_missing_gradients",
    "custom-backward": "08_missing_gradients",
    "broadcast-loss": "08_missing_gradients",
}


class Findings:
    def __init__(self) -> None:
        self.explained = 0  # The leaves that already have a finding.
        self.unseen: dict[tuple[str, int], Place] = {}
        self._found: dict[tuple[str, int], tuple[Finding, dict[Leaf, None]]] = {}

    def add(
        self,
        kind: str,
        site: Site,
        message: str,
        fix: str,
        leaves: Iterable[Leaf] = (),
        related: Mapping[str, Site | None] | None = None,
    ) -> None:
        key = site.file, site.line
        if key not in self._found:
            places = {key: place(site, message)}
            for note, other in (related or {}).items():
                if other:
                    places.setdefault((other.file, other.line), place(other, note))
            at, *others = places.values()
            finding = Finding(kind, at.file, at.line, at.source, message, fix, (), LESSONS[kind], tuple(others))
            self._found[key] = finding, {}
        _, affected = self._found[key]
        for leaf in leaves:
            self.explained |= leaf.bit
            if len(affected) < 10_000:
                affected[leaf] = None

    def cannot_see(self, site: Site, reason: str) -> None:
        if (site.file, site.line) not in self.unseen:
            self.unseen[site.file, site.line] = place(site, reason)

    def __bool__(self) -> bool:
        return bool(self._found)

    def written_out(self, everyone: Iterable[Leaf]) -> list[Finding]:
        """Parameters get their names last, since a later census may know better ones."""
        known, findings = set(map(str, everyone)), []
        for finding, leaves in self._found.values():
            names = tuple(dict.fromkeys(map(str, leaves)))
            findings.append(dataclasses.replace(finding, parameters=names, affects=_in_short(names, known)))
        return findings


def _in_short(names: tuple[str, ...], known: set[str]) -> str:
    """Too many to list go by the name of their module, if they are the whole of it."""
    module = names[0] if len(names) > 6 else ""
    while module := module.rpartition(".")[0]:
        if {name for name in known if name.startswith(f"{module}.")} == set(names):
            return f"all {len(names):,} of {module}"
    return listing(names, 6)


def place(site: Site, message: str) -> Place:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return Place(cell_label(shell, site.file), site.line, linecache.getline(site.file, site.line).strip(), message)


def cell_label(shell: Any, file: str) -> str:
    """A cell goes by its number, as in IPython's tracebacks. Any other file keeps its name."""
    label = shell and shell.compile.format_code_name(file)
    return " ".join(label) if label else file
