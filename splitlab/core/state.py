"""The envelope around everything that users store."""

from collections.abc import Mapping
from typing import Any


def stamp(kind: str, version: int) -> dict[str, Any]:
    """The two entries that open a ``state_dict``."""
    return {"format": f"splitlab.{kind}", "version": version}


def check_stamp(state: object, kind: str, version: int) -> None:
    """Refuse a ``state`` that isn't ``kind``'s, or that a later splitlab wrote."""
    found = state.get("format") if isinstance(state, Mapping) else None
    if not isinstance(state, Mapping) or found != f"splitlab.{kind}":
        what = f"the state of {found}" if found else f"a {type(state).__name__} with no 'format' entry"
        raise ValueError(f"this is {what}. Pass what {kind}.state_dict() returned.")
    if state.get("version") not in range(1, version + 1):
        raise ValueError(
            f"this {kind} state has format version {state.get('version')!r}, and this splitlab reads up to "
            f"{version}. Upgrade splitlab to open it."
        )
