"""Random programs, run on the device, compiled or captured, judged against eager, and shrunk."""

import dataclasses
import warnings

from support.compare import assuming_cache, cutting_every
from support.fuzzer import aliasing, even, networks, sharding
from support.fuzzer.judge import EagerRefuses, difference

KINDS = {"aliasing": aliasing.generate, "network": networks.generate, "even": even.generate}
# One, an even split, and more threads than most loops have blocks.
THREADS = (1, 2, 7)
# The host's, and ones so small that a network's arrays are as a large model's.
CACHES = (0, 8 << 10, 64 << 10)
# Where a step is cut by itself, and before every few calls.
CUTS = (0, 0, 1, 0, 4)


def shrink(lines, fails):
    """Drops lines for as long as the program still fails."""
    while True:
        shorter = (lines[:i] + lines[i + 1 :] for i in reversed(range(len(lines))))
        smaller = next(filter(fails, shorter), None)
        if smaller is None:
            return lines
        lines = smaller


def check(kind, seed, front_end="device"):
    """A report on the smallest failing form of this seed's program, or None.

    Raises EagerRefuses if there is nothing to compare with.
    """
    threads = THREADS[seed % len(THREADS)]
    cache = CACHES[seed // len(THREADS) % len(CACHES)]
    cuts = CUTS[seed // len(THREADS) % len(CUTS)]

    def fault_in(lines):
        try:
            return lines and difference(dataclasses.replace(whole, lines=lines), front_end, threads)
        except EagerRefuses:
            return None

    with warnings.catch_warnings(action="ignore"), assuming_cache(cache), cutting_every(cuts):
        whole = KINDS[kind](seed)
        if front_end == "sharded":
            whole = sharding.with_shardings(whole, seed)
        if (first := difference(whole, front_end, threads)) is None:
            return None
        lines = shrink(whole.lines, fault_in)
        title = f"# {kind} {seed}, {front_end}, {threads} threads, cache {cache or 'of the host'}"
        title += f", cut every {cuts} calls" if cuts else ""
        fault = fault_in(lines) or f"only once: {first}"
        return f"{title}\n{dataclasses.replace(whole, lines=lines)}\n# {fault}"


def reports(kind, seeds, front_end="device"):
    return [report for seed in seeds if (report := check(kind, seed, front_end))]
