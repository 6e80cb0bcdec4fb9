"""Bytes on a link."""

from dataclasses import dataclass

from ..core.text import format_bytes


@dataclass(frozen=True)
class Traffic:
    """Bytes of messages, headers included, before encryption. Subtract two readings to measure what lies between.

    Whole copies of weights and optimizer state count under ``snapshots``, in either direction, and nowhere else.

    >>> Traffic(3_000, 2_500, 40_000) - Traffic(1_000, 500, 40_000)
    2 kB sent, 2 kB received, 0 B of snapshots
    """

    sent: int = 0
    received: int = 0
    snapshots: int = 0

    @property
    def total(self) -> int:
        return self.sent + self.received

    def __add__(self, other: "Traffic") -> "Traffic":
        return Traffic(self.sent + other.sent, self.received + other.received, self.snapshots + other.snapshots)

    def __sub__(self, other: "Traffic") -> "Traffic":
        return Traffic(self.sent - other.sent, self.received - other.received, self.snapshots - other.snapshots)

    def __repr__(self) -> str:
        sent, received, snapshots = map(format_bytes, (self.sent, self.received, self.snapshots))
        return f"{sent} sent, {received} received, {snapshots} of snapshots"
