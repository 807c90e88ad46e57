"""Starts a process for each contender, checks their outputs, then times them in turn."""

import argparse
import contextlib
import json
import multiprocessing
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from _lazuli.bench import options, report
from _lazuli.bench.contenders import CONTENDERS
from _lazuli.observe.costs import measure_peak

# The largest error allowed, as a share of eager's largest output.
_TOLERANCE = 1e-3
# By a word in the workload's or the contender's name: for 16-bit and 8-bit arithmetic, other
# dropout masks, and CUDA's convolutions, which default to TF32. Convolutions with random weights
# magnify each layer's rounding, ours and our peers' alike: `agreement` judges those in int8.
_ROUGH_TOLERANCES = {
    "calibrated": 5e-1,
    "high": 1e-2,
    "bf16": 4e-2,
    "int8": 2e-1,
    "counter": 4e-2,
    "cuda": 4e-2,
}
# Idle threads of the contender before spin for a while; they must not be in the next one's way.
_PAUSE_SECONDS = 0.05
_CACHE_FOLDERS = ("LAZULI_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
# JAX would take most of a GPU's memory for the first process.
_SHARING = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


class _Worker:
    def __init__(
        self, workload: str, contender: str, args: argparse.Namespace, folder: str
    ) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        self._timeout = args.timeout
        self.row: dict[str, Any] = {"workload": workload, "contender": contender}
        self.times: list[float] = []
        self.outputs: list[Any] | None = None
        cache = tempfile.mkdtemp(dir=folder)
        command = [workload, contender, str(args.threads), str(int(args.profile or args.sweep))]
        self._process = subprocess.Popen(
            [sys.executable, "-m", "_lazuli.bench.worker", str(theirs.fileno()), *command],
            pass_fds=[theirs.fileno()],
            env=_SHARING | os.environ | dict.fromkeys(_CACHE_FOLDERS, cache),
            stdout=subprocess.DEVNULL,
            stderr=None if args.verbose else subprocess.DEVNULL,
            start_new_session=True,
        )
        theirs.close()

    def ask(self, request: str | None) -> dict[str, Any]:
        """The worker's answer. If it has none, the row says why."""
        if "error" in self.row:
            return {}
        try:
            if request is not None:
                self._connection.send(request)
            ready = self._connection.poll(self._timeout)
            answer = (
                self._connection.recv() if ready else {"error": f"no answer in {self._timeout} s"}
            )
        except (EOFError, OSError):
            answer = {"error": f"the process ended with status {self._process.wait()}"}
        if "error" in answer:
            self.row |= answer
            self.close()
        return answer

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


def largest_error(outputs: Sequence[Any], expected: Sequence[Any]) -> float:
    errors = [
        np.abs(got - wanted).max() / max(np.abs(wanted).max(), 1e-30)
        if got.shape == wanted.shape
        else np.inf
        for got, wanted in zip(outputs, expected, strict=True)
    ]
    return float(np.max(errors))


def _check(workers: Sequence[_Worker]) -> None:
    """Of one workload, the reference's first."""
    expected = workers[0].outputs
    for worker in workers:
        if worker.outputs is None:
            continue
        if expected is None:
            worker.row["error"] = "eager gave no output to check against"
            continue
        error = worker.row["relative_error"] = largest_error(worker.outputs, expected)
        names = worker.row["workload"] + worker.row["contender"] + workers[0].row["contender"]
        rough = (most for word, most in _ROUGH_TOLERANCES.items() if word in names)
        if not error <= max(rough, default=_TOLERANCE):
            worker.row["error"] = f"differs from eager by {error:.1e} of its largest output"


def _time(workers: Sequence[_Worker], repeat: int) -> list[dict[str, Any]]:
    for _ in range(repeat):
        for worker in workers:
            time.sleep(_PAUSE_SECONDS)
            worker.times += worker.ask("time").get("times", [])
    for worker in workers:
        worker.row |= worker.ask("finish")
        worker.close()  # A process that exits by itself takes a core from the next profile.
        if "error" not in worker.row:
            worker.row["step_s"] = statistics.median(worker.times)
    return [worker.row for worker in workers]


def race(workloads: Sequence[str], args: argparse.Namespace) -> Iterator[list[dict[str, Any]]]:
    """The rows of each workload, the baseline's first. Nothing is timed until all are warm."""
    # That is eager too, and the CPU would take minutes for a workload that is made for a GPU.
    reference = "cuda" if args.against == "cuda" else "eager"
    entries = [
        (workload, name)
        for workload in workloads
        for name in dict.fromkeys([reference, args.against, *args.contenders])
        if workload.endswith("_infer")
        or not CONTENDERS[name].inference_only
        or workload in CONTENDERS[name].also
    ]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as cleanup:

        def warm(entry: tuple[str, str]) -> _Worker:
            worker = _Worker(*entry, args, folder)
            cleanup.callback(worker.close)
            answer = worker.ask(None)
            worker.outputs = answer.get("outputs")
            if worker.outputs is not None:
                worker.row["first_step_s"] = answer["first_step"]
            return worker

        pool = ThreadPoolExecutor(args.jobs)
        cleanup.callback(pool.shutdown, wait=False, cancel_futures=True)
        everyone = list(pool.map(warm, entries))
        for workload in workloads:
            workers = [worker for worker in everyone if worker.row["workload"] == workload]
            _check(workers)
            if args.against != reference:
                workers.pop(0).close()
            yield _time(workers, args.repeat)


def _contenders(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    for name in names:
        if name not in CONTENDERS:
            raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(CONTENDERS)}")
    return names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_filter(parser)
    options.add_timing(parser)
    add = parser.add_argument
    add("--more", action="store_true", help="add the workloads beyond the main ten")
    add("--sweep", action="store_true", help="race timm's and Transformers' families instead")
    add(
        "--contenders",
        type=_contenders,
        default="device,compile,inductor",
        help=f"besides eager, any of {', '.join(CONTENDERS)} (default: %(default)s)",
    )
    add("--against", choices=CONTENDERS, default="eager", metavar="NAME", help="the baseline")
    add(
        "--jobs",
        type=options.positive,
        default=1,
        help="warm up all workloads first, this many processes at a time, which slows first steps",
    )
    add(
        "--timeout",
        type=options.positive,
        default=600,
        help="seconds to wait for a process to answer",
    )
    add("--profile", action="store_true", help="also print the time by kernel")
    add("--json", metavar="FILE", type=argparse.FileType("w"), help="write the rows here too")
    add("--verbose", action="store_true", help="show the processes' own messages")


def main(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    try:
        from _lazuli.bench.families import FAMILIES
        from _lazuli.bench.more_workloads import MORE_WORKLOADS
        from _lazuli.bench.workloads import WORKLOADS
    except ModuleNotFoundError as error:
        parser.error(f"{error}: install the extra, with pip install 'torch-lazuli[bench]'")
    offered = [*(FAMILIES if args.sweep else WORKLOADS), *(MORE_WORKLOADS if args.more else ())]
    chosen = list(filter(args.filter.search, offered))
    if not chosen:
        parser.error(f"no workload matches {args.filter.pattern!r}; there are {', '.join(offered)}")

    rows: list[dict[str, Any]] = []
    peak = measure_peak(args.threads) if args.profile or args.sweep else None
    print(report.header(args.against))
    for together in [chosen] if args.jobs > 1 else [[workload] for workload in chosen]:
        for results in race(together, args):
            print(report.table(results, peak if args.profile else None), flush=True)
            rows += results
    print(report.summary(rows, args.against))
    if peak is not None and args.sweep:
        print(report.weak_spots(rows, args.against, peak))
    if args.json:
        json.dump({"threads": args.threads, "rows": rows}, args.json, indent=1)
        args.json.close()
    return int(any("error" in row for row in rows))
