"""An explanation's advice, with set times in place of the measured ones."""

import dataclasses

from _lazuli.observe.advice import advise
from _lazuli.observe.findings import Part


def advice_if(explanation, *, kernels=0.0, operator=1e-5, compile=0.02, call=1e-5):
    """Each argument is the seconds of one: a step's kernels, a recorded operator, and so on."""
    found = explanation._findings()
    steps = [
        step._replace(
            recording_seconds=operator * step.trace.operators,
            compile_seconds=compile * bool(step.compile_seconds),
            tracing_seconds=compile * bool(step.tracing_seconds),
            replay_seconds=call * step.trace.operators * bool(step.replay_seconds),
        )
        for step in found.steps
    ]
    calls = [c for c in found.costs if c.part is not Part.KERNELS]
    calls = [dataclasses.replace(cost, seconds=call * cost.calls) for cost in calls]
    moved = sum(c.bytes for c in found.costs if c.part is Part.KERNELS)
    for cost in (c for c in found.costs if c.part is Part.KERNELS):
        share = cost.bytes / max(moved, 1)
        calls.append(dataclasses.replace(cost, seconds=kernels * len(steps) * share))
    seconds = dict.fromkeys(Part, 0.0) | {
        Part.PYTHON: sum(step.recording_seconds for step in steps),
        Part.COMPILING: sum(step.compile_seconds + step.tracing_seconds for step in steps),
        Part.KERNELS: kernels * len(steps),
        Part.LIBRARY: sum(cost.seconds for cost in calls if cost.part is not Part.KERNELS),
    }
    return advise(found._replace(steps=steps, seconds=seconds, costs=calls, pauses=[]))
