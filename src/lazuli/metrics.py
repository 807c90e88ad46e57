"""Counts of what Lazuli has done in this process."""

from _lazuli import _C

__all__ = ["counter", "fallbacks", "library_calls", "report", "reset"]

_COUNTERS = (
    "operators_recorded",
    "executions",
    "replays",
    "traces_compiled",
    "cache_hits",
    "cache_evictions",
    "kernels_compiled",
    "disk_hits",
    "kernels_launched",
    "fused_inplace",
    "flat_accesses",
    "weights_packed",
    "bytes_copied",
    "bytes_to_device",
    "bytes_to_host",
    "system_allocations",
    "compile_ns",
    "execute_ns",
)


def counter(name: str) -> int:
    """The value of one counter since the last `reset`."""
    if name not in _COUNTERS:
        raise ValueError(f"there is no counter {name!r}; the counters are {', '.join(_COUNTERS)}")
    return _C.counters().get(name, 0)


def _calls(prefix: str) -> dict[str, int]:
    return {
        name.removeprefix(prefix): count
        for name, count in _C.counters().items()
        if name.startswith(prefix) and count > 0
    }


def fallbacks() -> dict[str, int]:
    """Calls that ATen ran for want of generated code, by operator."""
    return _calls(_C.FALLBACK_PREFIX)


def library_calls() -> dict[str, int]:
    """Calls left to ATen on purpose: random draws, FFT, sorting, LAPACK, data-dependent shapes."""
    return _calls(_C.LIBRARY_PREFIX)


def reset() -> None:
    """Sets every count to zero. Caches keep their contents."""
    _C.reset_counters()


def report() -> str:
    """All counts, one to a line."""
    rows = [(name, counter(name)) for name in _COUNTERS]
    rows += [(f"library call {name}", count) for name, count in library_calls().items()]
    rows += [(f"fallback {name}", count) for name, count in fallbacks().items()]
    width = max(len(name) for name, _ in rows)
    return "\n".join(f"{name:<{width}}  {count}" for name, count in rows)
