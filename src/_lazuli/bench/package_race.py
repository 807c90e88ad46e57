"""Races a package against ONNX Runtime and `lazuli.capture`, on the inference workloads."""

import argparse
import contextlib
import json
import pathlib
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from typing import Any

import numpy as np
import torch

from _lazuli.bench import contenders, driver, options
from lazuli_compile import package

_WORKLOADS = ("resnet50_infer", "mobilenet_v2_infer", "bert_base_infer", "minilm_infer")
_MODULES = {"package": "lazuli_runtime", "onnxruntime": "onnxruntime"}


def _prepare(workload: str, folder: pathlib.Path, threads: int) -> None:
    from _lazuli.bench.workloads import WORKLOADS

    def write(function: Any, batch: dict[str, Any]) -> None:
        wanted = function(batch).numpy()

        def keep(path: str) -> Any:
            shutil.copytree(pathlib.Path(path).parent, folder, dirs_exist_ok=True)
            return lambda _: wanted

        contenders._exported(keep, function)(batch)
        package(function, [(batch,)], folder / "model.lazuli", threads=threads)
        np.savez(folder / "inputs.npz", **{name: value.numpy() for name, value in batch.items()})
        np.save(folder / "eager.npy", wanted)

    torch.manual_seed(0)
    WORKLOADS[workload]("cpu", lambda function: lambda batch: write(function, batch))()


def _turn(name: str, folder: pathlib.Path, threads: int) -> dict[str, Any]:
    """A new process opens the file, and runs one burst."""
    script = pathlib.Path(__file__).with_name("deployed.py")
    command = [sys.executable, "-P", str(script), _MODULES[name], str(folder), str(threads)]
    return dict(json.loads(subprocess.check_output(command)))


def _race(workload: str, folder: pathlib.Path, args: argparse.Namespace) -> bool:
    turns: dict[str, list[dict[str, Any]]] = defaultdict(list)
    with (
        tempfile.TemporaryDirectory() as cache,
        contextlib.closing(driver._Worker(workload, "capture", args, cache)) as captured,
    ):
        captured.ask(None)
        for _ in range(args.repeat):
            captured.times += captured.ask("time").get("times", [])
            time.sleep(driver._PAUSE_SECONDS)
            for name in _MODULES:
                turns[name].append(_turn(name, folder, args.threads))
    if "error" in captured.row:
        print(f"{workload}: capture failed: {captured.row['error']}")
        return False
    print(f"{workload:20}{'capture':14}{1e3 * statistics.median(captured.times):9.2f}")
    for name, rows in turns.items():
        step = statistics.median(seconds for row in rows for seconds in row["times"])
        first, grown = (statistics.median(row[key] for row in rows) for key in ("first_s", "bytes"))
        print(f"{workload:20}{name:14}{1e3 * step:9.2f}{1e3 * first:18.1f}{grown / 1e6:12.0f}")
    errors = [row["error"] for rows in turns.values() for row in rows]
    if not (is_right := all(error <= driver._TOLERANCE for error in errors)):
        print(f"{workload}: a result differs from eager by {np.max(errors):.1e} of its largest")
    return is_right


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_filter(parser)
    options.add_timing(parser, repeat=7, threads=torch.get_num_threads())
    parser.add_argument("--folder", help="keeps the files, and uses those that it has")
    parser.set_defaults(timeout=600, profile=False, sweep=False, verbose=False)


def main(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    print(f"{'':34}{'step, ms':>9}{'first result, ms':>18}{'memory, MB':>12}")
    passed = True
    with tempfile.TemporaryDirectory() as scratch:
        for workload in filter(args.filter.search, _WORKLOADS):
            folder = pathlib.Path(args.folder or scratch, workload)
            if not (folder / "eager.npy").exists():
                _prepare(workload, folder, args.threads)
            passed &= _race(workload, folder, args)
    return int(not passed)
