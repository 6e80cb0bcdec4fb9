"""Numbers and lists as people read them."""

from collections.abc import Iterable


def format_bytes(count: float) -> str:
    """Decimal units, three significant digits.

    >>> [format_bytes(n) for n in (12, 1_234, 999_900, 33_400_000)]
    ['12 B', '1.23 kB', '1 MB', '33.4 MB']
    """
    for unit in ("B", "kB", "MB", "GB"):
        if abs(count) < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def listing(items: Iterable[object], limit: int = 12) -> str:
    """Join with commas, and say how many were left out.

    >>> listing("abcde", limit=3)
    'a, b, c and 2 more'
    """
    names = [str(item) for item in items]
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")
