"""Interleaved timing, and the table that every benchmark prints."""

import gc
import statistics
import time


def race(contenders, rounds=9, least=0.05):
    """Median seconds a call for each of `contenders` ({name: callable}).

    They take turns, so that a busy moment hits all alike. A turn repeats a quick call for about `least` seconds.
    """

    def turn(call, repeats):
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        return (time.perf_counter() - start) / repeats

    repeats = {}
    for name, call in contenders.items():
        call()
        repeats[name] = max(1, round(least / turn(call, 1)))
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            times[name].append(turn(call, repeats[name]))
    return {name: statistics.median(values) for name, values in times.items()}


def heading(title):
    print(f"\n### {title}\n\n| Case | splitlab | Beside | Theirs | Ratio | Target |\n|---|---|---|---|---|---|")


def row(case, ours, beside, theirs, at_most=None, unit="s"):
    """One line of the table. The ratio is ours over theirs, so lower is better; `unit` is "s" or "B"."""

    def show(value):
        if unit == "B":
            return f"{value / 1e6:.3g} MB"
        return f"{value:.3g} s" if value >= 0.9995 else f"{value * 1e3:.3g} ms"

    ratio = ours / theirs
    target = "" if at_most is None else f"≤ {at_most:.3g}: {'met' if ratio <= at_most else '**missed**'}"
    print(f"| {case} | {show(ours)} | {beside} | {show(theirs)} | {ratio:.3g} | {target} |", flush=True)


def growth(case, make, size, rounds=5):
    """One line for a job at ten times `size`, beside ten times its cost at `size`. `make(size)` returns the call."""
    contenders = {"small": make(size), "large": make(10 * size)}
    gc.collect()
    gc.freeze()  # Or a full collection, which takes 0.2 s for the imported modules alone, lands on the larger size.
    found = race(contenders, rounds)
    gc.unfreeze()
    row(f"{case}: {10 * size:,}", found["large"], f"ten times {size:,}", 10 * found["small"], at_most=1.25)
