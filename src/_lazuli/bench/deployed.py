"""Opens and times a deployed model. It runs as a script, so that nothing imports PyTorch."""

import importlib
import json
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

_BURST_SECONDS = 0.25


def _package(library: Any, folder: str, threads: int) -> Callable[[dict[str, Any]], Any]:
    return library.load(f"{folder}/model.lazuli", threads=threads, map=True)


def onnx_session(library: Any, folder: str, threads: int) -> Callable[[dict[str, Any]], Any]:
    library.disable_telemetry_events()
    options = library.SessionOptions()
    options.intra_op_num_threads = threads
    session = library.InferenceSession(f"{folder}/model.onnx", options, ["CPUExecutionProvider"])
    names = [entry.name for entry in session.get_inputs()]
    return lambda batch: session.run(None, dict(zip(names, batch.values(), strict=True)))[0]


def peak_bytes() -> int:
    with open("/proc/self/status") as status:
        return 1024 * int(dict(line.split(":") for line in status)["VmHWM"].split()[0])


def main(module: str, folder: str, threads: str) -> None:
    library, batch = importlib.import_module(module), dict(np.load(f"{folder}/inputs.npz"))
    before, start = peak_bytes(), time.perf_counter()
    run = (onnx_session if module == "onnxruntime" else _package)(library, folder, int(threads))
    result = run(batch)
    first = time.perf_counter() - start
    marks = [time.perf_counter()]
    while marks[-1] - marks[0] < _BURST_SECONDS:
        run(batch)
        marks.append(time.perf_counter())
    row = {"first_s": first, "times": np.diff(marks).tolist(), "bytes": peak_bytes() - before}
    wanted = np.load(f"{folder}/eager.npy")
    print(json.dumps(row | {"error": float(np.abs(result - wanted).max() / np.abs(wanted).max())}))


if __name__ == "__main__":
    main(*sys.argv[1:])
