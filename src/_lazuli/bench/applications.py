"""Times deployed applications. It runs as a script, so that nothing imports PyTorch."""

import json
import os
import runpy
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

LARGEST_REQUEST = 32, 512
CONTEXT, NEW_TOKENS = 2048, 64
_REQUESTS, _PROMPT_TOKENS = 16, 32
# A new shape's own cost shows only where a call's noise is smaller than that.
_LARGEST_SHORT_REQUEST, _SHORT_REQUESTS = (2, 32), 60


def _neighbour(name: str) -> dict[str, Any]:
    return runpy.run_path(os.path.join(os.path.dirname(__file__), name))


def _seconds(run: Callable[[Any], Any], request: Any) -> float:
    start = time.perf_counter()
    run(request)
    return time.perf_counter() - start


def _requests(folder: str, threads: int, rounds: int) -> dict[str, Any]:
    import onnxruntime

    import lazuli_runtime

    def requests(count: int, largest: tuple[int, int]) -> Any:
        """Of distinct shapes. The first sentence fills each, and the others are padded."""
        for number in random.choice(np.prod(largest), count, replace=False):
            batch, length = np.add(np.unravel_index(number, largest), 1)
            lengths = np.append(length, random.integers(1, length + 1, batch - 1))
            mask = (np.arange(length) < lengths[:, None]).astype(np.int64)
            yield {"ids": random.integers(1000, 20000, mask.shape) * mask, "mask": mask}

    random, package = (
        np.random.default_rng(0),
        lazuli_runtime.load(f"{folder}/model.lazuli", threads=threads),
    )
    runs = {
        "package": lambda request: package(**request),
        "onnxruntime": _neighbour("deployed.py")["onnx_session"](onnxruntime, folder, threads),
    }
    row: dict[str, Any] = {"first": []}
    for request in requests(_SHORT_REQUESTS, _LARGEST_SHORT_REQUEST):
        first, *later = (_seconds(runs["package"], request) for _ in range(4))
        row["first"].append(first - statistics.median(later))
    chosen = list(requests(_REQUESTS, LARGEST_REQUEST))
    times: dict[str, list[list[float]]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            times[name].append([_seconds(run, request) for request in chosen])
            time.sleep(0.2)  # Its threads stop spinning.
    ours, theirs = (run(chosen[0]) for run in runs.values())
    row["error"] = float(np.abs(ours - theirs).max())
    return row | {name: np.median(taken, 0).tolist() for name, taken in times.items()}


def prompt(turn: int) -> list[int]:
    return np.random.default_rng(turn % 2**32).integers(100, 20000, _PROMPT_TOKENS).tolist()


def _packaged_chat(folder: str, threads: int, tokens: list[int]) -> list[float]:
    import lazuli_runtime

    times = [time.time()]
    model = lazuli_runtime.load(f"{folder}/model.lazuli", threads=threads, map=True)
    model.generate(
        tokens, max_new_tokens=NEW_TOKENS, stops=[], on_token=lambda _: times.append(time.time())
    )
    return times


def _llama_cpp_chat(folder: str, threads: int, tokens: list[int]) -> list[float]:
    import llama_cpp  # noqa: F401

    make = _neighbour("llama_cpp_peer.py")["LlamaCpp"]
    start, to_the_clock = time.time(), time.time() - time.perf_counter()
    model = make(f"{folder}/model.gguf", "q4")
    model.load(CONTEXT, threads)
    return [start, *(mark + to_the_clock for mark in model.generate(tokens, NEW_TOKENS)[1:])]


CHATS = {"package": _packaged_chat, "llama.cpp": _llama_cpp_chat}


def main(what: str, folder: str, threads: str, number: str) -> dict[str, Any]:
    if what not in CHATS:
        return _requests(folder, int(threads), int(number))
    times = CHATS[what](folder, int(threads), prompt(int(number)))
    return {"times": times, "bytes": _neighbour("deployed.py")["peak_bytes"]()}


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
