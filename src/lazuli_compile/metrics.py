"""Counts and times of what Lazuli has done in this process."""

from typing import Any

from _lazuli import _C
from _lazuli.observe.counts import calls
from _lazuli.observe.listener import loops

__all__ = ["as_dict", "counter", "fallbacks", "library_calls", "report", "reset", "timer"]

_COUNTERS = (
    "operators_recorded",
    "executions",
    "replays",
    "uncompiled_steps",
    "captures",
    "captured_calls",
    "audits",
    "traces_compiled",
    "pieces_planned",
    "pieces_reused",
    "cache_hits",
    "cache_evictions",
    "kernels_compiled",
    "disk_hits",
    "disk_misses",
    "kernels_launched",
    "fused_inplace",
    "flat_accesses",
    "weights_packed",
    "bytes_copied",
    "bytes_to_device",
    "bytes_to_host",
    "system_allocations",
    "xla_programs",
    "xla_downloads",
    "xla_uploads",
    "xla_bytes_uploaded",
    "xla_bytes_downloaded",
    "xla_donations",
)
_TIMERS = (
    "trace",
    "probe",
    "cache_lookup",
    "compile",
    "lower",
    "kernel_compile",
    "disk_read",
    "disk_write",
    "execute",
    "graph_inputs",
    "graph_outputs",
    "to_device",
    "to_host",
)
_STATISTICS = ("total", "p50", "p90", "p99", "max")


def counter(name: str) -> int:
    """The value of one counter since the last `reset`."""
    if name not in _COUNTERS:
        raise ValueError(f"there is no counter {name!r}; the counters are {', '.join(_COUNTERS)}")
    return _C.counters().get(name, 0)


def _in_seconds(summary: tuple[int, ...] | None) -> dict[str, float]:
    count, *times = summary or (0,) * (1 + len(_STATISTICS))
    return {"count": count} | {key: ns / 1e9 for key, ns in zip(_STATISTICS, times, strict=True)}


def timer(name: str) -> dict[str, float]:
    """One timer's `count`, and its `total`, `p50`, `p90`, `p99` and `max` in seconds."""
    if name not in _TIMERS:
        raise ValueError(f"there is no timer {name!r}; the timers are {', '.join(_TIMERS)}")
    return _in_seconds(_C.timers().get(name))


def fallbacks() -> dict[str, int]:
    """Calls that ATen ran for want of generated code, by operator."""
    return calls(_C.FALLBACK_PREFIX)


def library_calls() -> dict[str, int]:
    """Calls left to ATen on purpose: random draws, FFT, sorting, LAPACK, data-dependent shapes."""
    return calls(_C.LIBRARY_PREFIX)


def reset() -> None:
    """Sets every count and time to zero. Caches keep their contents."""
    _C.reset_metrics()
    loops.reset()


def as_dict() -> dict[str, dict[str, Any]]:
    """Everything, in a form that `json` can write."""
    counters, timers = _C.counters(), _C.timers()
    operators = calls(_C.OPERATOR_PREFIX)
    timed = {name: timers.get(_C.OPERATOR_PREFIX + name) for name in operators}
    return {
        "counters": {name: counters.get(name, 0) for name in _COUNTERS},
        "timers": {name: _in_seconds(timers.get(name)) for name in _TIMERS},
        "operators": operators,
        "operator_timers": {name: _in_seconds(t) for name, t in timed.items() if t and t[0]},
        "library_calls": library_calls(),
        "fallbacks": fallbacks(),
    }


def report() -> str:
    """Everything, as tables."""
    tables = []
    for title, rows in as_dict().items():
        lines = []
        for name, value in rows.items():
            if isinstance(value, dict):
                times = "".join(f"{value[key] * 1e3:>12.3f}" for key in _STATISTICS)
                lines.append(f"  {name:<44}{value['count']:>12}{times}")
            else:
                lines.append(f"  {name:<44}{value:>12}")
        heads = ["count", *(f"{key} ms" for key in _STATISTICS if title.endswith("timers"))]
        if lines:
            tables.append("\n".join([f"{title:<46}{''.join(f'{h:>12}' for h in heads)}", *lines]))
    return "\n\n".join(tables)
