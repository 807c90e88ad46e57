"""Starts a process for each contender, checks their outputs, then times them in turn."""

import argparse
import contextlib
import json
import multiprocessing
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from _lazuli.bench import report
from _lazuli.bench.contenders import CONTENDERS

# The largest error allowed, as a share of eager's largest output.
_TOLERANCE = 1e-3
# For 16-bit arithmetic, and for other dropout masks.
_ROUGH = re.compile("bf16|counter")
_ROUGH_TOLERANCE = 4e-2
# Idle threads of the contender before spin for a while; they must not be in the next one's way.
_PAUSE_SECONDS = 0.05


class _Worker:
    def __init__(
        self, workload: str, contender: str, args: argparse.Namespace, folder: str
    ) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        self._timeout = args.timeout
        self.row: dict[str, Any] = {"workload": workload, "contender": contender}
        self.times: list[float] = []
        cache = os.path.join(folder, contender)
        command = [workload, contender, str(args.threads), str(int(args.profile))]
        self._process = subprocess.Popen(
            [sys.executable, "-m", "_lazuli.bench.worker", str(theirs.fileno()), *command],
            pass_fds=[theirs.fileno()],
            env=os.environ | {"LAZULI_CACHE_DIR": cache, "TORCHINDUCTOR_CACHE_DIR": cache},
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


def race(workload: str, args: argparse.Namespace) -> list[dict[str, Any]]:
    workers: list[_Worker] = []
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as cleanup:
        expected = None
        for name in args.contenders:
            if CONTENDERS[name].inference_only and not workload.endswith("_infer"):
                continue
            workers.append(worker := _Worker(workload, name, args, folder))
            cleanup.callback(worker.close)
            answer = worker.ask(None)
            expected = answer.get("outputs") if name == "eager" else expected
            if "outputs" not in answer:
                continue
            if expected is None:
                worker.row["error"] = "eager gave no output to check against"
                continue
            error = largest_error(answer["outputs"], expected)
            worker.row |= {"first_step_s": answer["first_step"], "relative_error": error}
            if not error <= (_ROUGH_TOLERANCE if _ROUGH.search(workload) else _TOLERANCE):
                worker.row["error"] = f"differs from eager by {error:.1e} of its largest output"
        for _ in range(args.repeat):
            for worker in workers:
                time.sleep(_PAUSE_SECONDS)
                worker.times += worker.ask("time").get("times", [])
        for worker in workers:
            worker.row |= worker.ask("finish")
            worker.close()  # A process that exits by itself takes a core from the next profile.
            if "error" not in worker.row:
                worker.row["step_s"] = statistics.median(worker.times)
    return [worker.row for worker in workers]


def _positive(text: str) -> int:
    if not text.isdigit() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _contenders(text: str) -> list[str]:
    names = list(dict.fromkeys(["eager", *(name.strip() for name in text.split(","))]))
    for name in names:
        if name not in CONTENDERS:
            raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(CONTENDERS)}")
    return names


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m lazuli.bench", description=__doc__)
    add = parser.add_argument
    add("--filter", default="", help="a regular expression that workload names must contain")
    add("--more", action="store_true", help="add the workloads beyond the main ten")
    add(
        "--contenders",
        type=_contenders,
        default="device,compile,inductor",
        help=f"besides eager, any of {', '.join(CONTENDERS)} (default: %(default)s)",
    )
    add("--repeat", type=_positive, default=5, help="rounds of timing (default: %(default)s)")
    add("--timeout", type=_positive, default=600, help="seconds to wait for a process to answer")
    add("--threads", type=_positive, default=2)
    add("--profile", action="store_true", help="also print Lazuli's time by kernel")
    add("--json", metavar="FILE", type=argparse.FileType("w"), help="write the rows here too")
    add("--verbose", action="store_true", help="show the processes' own messages")
    args = parser.parse_args(argv)
    try:
        from _lazuli.bench.more_workloads import MORE_WORKLOADS
        from _lazuli.bench.workloads import WORKLOADS
    except ModuleNotFoundError as error:
        parser.error(f"{error}: install the extra, with pip install 'torch-lazuli[bench]'")
    offered = [*WORKLOADS, *(MORE_WORKLOADS if args.more else ())]
    try:
        chosen = [name for name in offered if re.search(args.filter, name)]
    except re.error as error:
        parser.error(f"--filter is not a regular expression: {error}")
    if not chosen:
        parser.error(f"no workload matches {args.filter!r}; there are {', '.join(offered)}")

    rows: list[dict[str, Any]] = []
    peak = report.measure_peak(args.threads) if args.profile else None
    print(report.HEADER)
    for workload in chosen:
        results = race(workload, args)
        print(report.table(results, peak), flush=True)
        rows += results
    print(report.summary(rows))
    if args.json:
        json.dump({"threads": args.threads, "rows": rows}, args.json, indent=1)
        args.json.close()
    return int(any("error" in row for row in rows))
