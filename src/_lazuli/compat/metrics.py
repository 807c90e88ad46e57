"""`torch_xla.debug.metrics`."""

from collections import Counter
from collections.abc import Sequence

import lazuli
from _lazuli.compat import steps

__all__ = [
    "clear_all", "clear_counters", "clear_metrics", "counter_names", "counter_value",
    "executed_fallback_ops", "metric_data", "metric_names", "metrics_report",
    "short_metrics_report",
]  # fmt: skip

_COUNTERS = {"CachedCompile": "cache_hits", "UncachedCompile": "traces_compiled"}
_METRICS = {
    "CompileTime": "compile",
    "ExecuteTime": "execute",
    "LazyTracing": "trace",
    "TransferToDeviceTime": "to_device",
    "TransferFromDeviceTime": "to_host",
    "RunCachedGraphInputData": "graph_inputs",
    "RunCachedGraphOutputData": "graph_outputs",
}
# These add up bytes.
_TRAFFIC = {"OutboundData": "to_device", "InboundData": "to_host"}

# Counters and metrics are cleared apart, and Lazuli's own are left as they are.
_cleared: dict[str, Counter[str]] = {kind: Counter() for kind in ("counters", "samples", "time")}


def _totals(kind: str) -> Counter[str]:
    if kind == "counters":
        ours = {name: lazuli.metrics.counter(own) for name, own in _COUNTERS.items()}
        return Counter(ours | {"MarkStep": steps.steps_marked} | lazuli.metrics.fallbacks())
    key, unit = ("count", 1) if kind == "samples" else ("total", 1e9)
    timers = {name: lazuli.metrics.timer(own) for name, own in _METRICS.items()}
    totals = Counter({name: round(timer[key] * unit) for name, timer in timers.items()})
    for name, own in _TRAFFIC.items():
        count = lazuli.metrics.timer(own)["count"]
        totals[name] = int(count) if kind == "samples" else lazuli.metrics.counter(f"bytes_{own}")
    return totals


def _current(kind: str) -> Counter[str]:
    return _totals(kind) - _cleared[kind]


def clear_counters() -> None:
    _cleared["counters"] = _totals("counters")


def clear_metrics() -> None:
    _cleared.update(samples=_totals("samples"), time=_totals("time"))


def clear_all() -> None:
    clear_counters()
    clear_metrics()


def counter_names() -> list[str]:
    return list(_current("counters"))


def counter_value(name: str) -> int | None:
    return _current("counters").get(name)


def metric_names() -> list[str]:
    return list(_current("samples"))


def metric_data(name: str) -> tuple[int, float, tuple[()]] | None:
    """The number of samples, their sum in nanoseconds or bytes, and none of the samples."""
    samples = _current("samples").get(name)
    return None if samples is None else (samples, float(_current("time")[name]), ())


def executed_fallback_ops() -> list[str]:
    return [name for name in counter_names() if "::" in name]


def short_metrics_report(
    counter_names: Sequence[str] | None = None, metric_names: Sequence[str] | None = None
) -> str:
    counters, samples, time = map(_current, _cleared)
    return "".join(
        [
            f"Metric: {name}\n  TotalSamples: {count}\n  Accumulator: "
            + (f"{time[name]}B\n" if name in _TRAFFIC else f"{time[name] / 1e6:.3f}ms\n")
            for name, count in samples.items()
            if not metric_names or name in metric_names
        ]
        + [
            f"Counter: {name}\n  Value: {value}\n"
            for name, value in counters.items()
            if not counter_names or name in counter_names or "::" in name
        ]
    )


def metrics_report() -> str:
    return short_metrics_report()
