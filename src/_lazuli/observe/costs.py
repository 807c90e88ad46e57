"""What each kernel has cost, and how near it comes to the machine's peak."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

from _lazuli import _C
from _lazuli.observe.findings import Cost, Kernel, Part, Trace
from _lazuli.observe.places import Place

# Padding, packing and Winograd's transforms move a few times more than their operators touch.
_MOST_TRAFFIC = 4


class Peak(NamedTuple):
    """Each for one second."""

    flops: float
    bytes: float

    def share(self, flops: float, moved: float, seconds: float) -> float:
        """Of whichever limits the work. Data in cache can take it beyond 1."""
        return max(flops / self.flops, moved / self.bytes) / max(seconds, 1e-9)


@functools.cache
def measure_peak(threads: int) -> Peak:
    return Peak(*_C.measure_peak(threads))


def _identify(trace: Trace, kernel: Kernel) -> tuple[Part, str, Place]:
    if not kernel.origins:
        return Part.KERNELS, kernel.name, Place()
    call = trace._outline.calls[kernel.origins[0]]
    if kernel.name != f"call {call.operator}":
        return Part.KERNELS, kernel.name, call.place
    return Part.FALLBACKS if call.signature.falls_back else Part.LIBRARY, call.operator, call.place


def _needless_bytes(trace: Trace) -> list[float]:
    """For each kernel. One knows only some of its operators, so the whole step has to show it."""
    touched = [call.signature.touched_bytes for call in trace._outline.calls]
    if sum(kernel.bytes for kernel in trace._kernels) <= _MOST_TRAFFIC * sum(touched):
        return [0] * len(trace._kernels)
    return [max(k.bytes - sum(touched[call] for call in k.origins), 0) for k in trace._kernels]


def kernel_costs(traces: Iterable[Trace], *, by_line: bool = True) -> list[Cost]:
    """Over all runs. A call that ATen runs inside a trace is among them."""
    costs: dict[tuple[Part, str, Place], Cost] = {}
    for trace in traces:
        for kernel, needless in zip(trace._kernels, _needless_bytes(trace), strict=True):
            part, name, place = _identify(trace, kernel)
            key = part, name, place if by_line else Place()
            cost = costs.setdefault(key, Cost(*key))
            cost.add(trace.runs, kernel.nanoseconds / 1e9)
            cost.flops += kernel.flops * trace.runs
            cost.bytes += kernel.bytes * trace.runs
            cost.needless_bytes += needless * trace.runs
    return list(costs.values())
