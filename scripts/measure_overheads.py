"""Measures what the workloads do not: the cost of a call, and of shapes that never repeat."""

import copy
import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers as hf

import lazuli
from _lazuli.bench.workloads import small_llama

COMPILE = functools.partial(torch.compile, backend="lazuli", dynamic=True)


def seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def cost_of_a_call() -> None:
    a, b = torch.ones(8), torch.ones(8)
    # Two functions, since Dynamo would otherwise try both back ends' guards at each call.
    runs = {
        "lazuli": torch.compile(lambda x, y: x + y, backend="lazuli"),
        "inductor": torch.compile(lambda x, y: x + y),
    }
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(5000):
        for name, run in runs.items():
            times[name].append(seconds(functools.partial(run, a, b)))
    print("a + b:", ", ".join(f"{k} {statistics.median(v) * 1e6:.1f} us" for k, v in times.items()))


def every_length(model: Any, device: str) -> Iterator[None]:
    for length in range(8, 129):
        model(torch.randint(1000, (1, length)).to(device))[0].cpu()
        yield


def generation(model: Any, device: str) -> Iterator[None]:
    tokens, cache = torch.randint(1000, (1, 16)).to(device), hf.DynamicCache(config=model.config)
    for _ in range(128):
        logits = model(tokens, past_key_values=cache).logits
        tokens = logits[:, -1:].argmax(2).cpu().to(device)
        yield


def race(model: Any, steps: Callable[[Any, str], Iterator[None]], count: int) -> None:
    compiled = copy.deepcopy(model.eval())
    compiled.forward = COMPILE(compiled.forward)
    runs = {
        "eager": steps(model, "cpu"),
        "device": steps(copy.deepcopy(model).to(lazuli.device()), "lazuli"),
        "compile": steps(compiled, "cpu"),
    }
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(count):
        for name, run in runs.items():
            times[name].append(seconds(run.__next__))
    for name, spent in times.items():
        print(
            f"{steps.__name__}, {name}: {sum(spent[1:]):.2f} s after the first step, "
            f"{sum(spent[2:]):.2f} s after the second"
        )


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    lazuli.config.cache_dir = ""
    cost_of_a_call()
    race(hf.BertModel(hf.BertConfig()), every_length, 121)
    race(small_llama(), generation, 128)
