"""One workload and one contender, in a process that times steps when it is asked to."""

import sys
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch

from _lazuli import _C
from _lazuli.bench.contenders import CONTENDERS
from _lazuli.bench.families import FAMILIES
from _lazuli.bench.more_workloads import MORE_WORKLOADS
from _lazuli.bench.workloads import WORKLOADS
from _lazuli.observe.costs import kernel_costs
from _lazuli.observe.counts import calls
from _lazuli.observe.listener import explain
from _lazuli.xla import pjrt

WARM_UP_STEPS = 3
_BURST_SECONDS = 0.25


def _compiles() -> int:
    return _C.counters().get("traces_compiled", 0)


def _peak_bytes() -> int:
    # getrusage would count the parent's peak too.
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))


def _burst(step: Callable[[], Any]) -> list[float]:
    """Seconds of each step. The first is left out: another process had the caches before it."""
    step()
    times: list[float] = []
    while sum(times) < _BURST_SECONDS:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return times


def _profile(step: Callable[[], Any]) -> list[tuple[Any, ...]]:
    """For each kernel's name: its calls, seconds, FLOPs and bytes in one step."""
    with explain() as explanation:
        steps = len(_burst(step)) + 1
    return [
        (c.name, c.calls / steps, c.seconds / steps, c.flops / steps, c.bytes / steps)
        for c in kernel_costs(explanation.traces, by_line=False)
    ]


def _profile_gpu(step: Callable[[], Any]) -> list[tuple[Any, ...]]:
    """PyTorch's profiler sees XLA's kernels too. It knows nothing of their work."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        steps = len(_burst(step)) + 1
    return [
        (event.key[:100], event.count / steps, event.device_time_total * 1e-6 / steps, 0, 0)
        for event in profile.key_averages()
        if event.device_time_total
    ]


def _serve(driver: Connection, workload: str, name: str, threads: int, profile: bool) -> None:
    contender = CONTENDERS[name]
    sync = contender.sync()
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    run = (WORKLOADS | MORE_WORKLOADS | FAMILIES)[workload](contender.device, contender.wrap)
    sync()
    _C.reset_metrics()

    def step() -> torch.Tensor:
        result = run()
        sync()
        return result

    outputs, seconds, compiles = [], [], []
    for _ in range(WARM_UP_STEPS):
        start = time.perf_counter()
        result = step()
        seconds.append(time.perf_counter() - start)
        outputs.append(result.cpu().double().numpy())
        compiles.append(_compiles())
    driver.send({"first_step": seconds[0], "outputs": outputs})

    uses_gpu = contender.device == "cuda" or (
        contender.backend == "xla" and pjrt.platform() == "cuda"
    )
    while driver.recv() == "time":
        driver.send({"times": _burst(step)})
    driver.send(
        {
            "peak_bytes": _peak_bytes(),
            "traces_compiled": _compiles(),
            "late_compiles": _compiles() - compiles[1],
            "kernels_compiled": _C.counters().get("kernels_compiled", 0),
            "flat_accesses": _C.counters().get("flat_accesses", 0),
            "fallbacks": calls(_C.FALLBACK_PREFIX),
            "library_calls": calls(_C.LIBRARY_PREFIX),
            "profile": (_profile_gpu if uses_gpu else _profile)(step) if profile else [],
        }
    )


if __name__ == "__main__":
    descriptor, workload_name, contender_name, thread_count, profiled = sys.argv[1:]
    connection = Connection(int(descriptor))
    try:
        _serve(connection, workload_name, contender_name, int(thread_count), profiled == "1")
    except Exception as error:
        traceback.print_exc()
        connection.send({"error": f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"})
