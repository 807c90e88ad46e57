"""Long runs, each in its own process: python -m support.soak [NAME]"""

import resource
import statistics
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

import lazuli

# What the last quarter of a run may add to the resident memory.
LEVEL_BYTES = 4 << 20


def resident_bytes():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * resource.getpagesize()


def levels_off(step, steps):
    samples = []
    for i in range(1, steps + 1):
        step(i)
        if i % (steps // 400) == 0:
            samples.append(resident_bytes())
    sizes = [statistics.median(samples[at : at + 100]) for at in range(0, 400, 100)]
    print("  MB in each quarter:", *(f"{size / 1e6:.0f}" for size in sizes))
    assert sizes[-1] - sizes[-2] < LEVEL_BYTES


def training(steps=20_000):
    layers = torch.nn.Linear(32, 64), torch.nn.Dropout(0.1), torch.nn.ReLU(), torch.nn.Linear(64, 4)
    model = torch.nn.Sequential(*layers).to("lazuli")
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    def loss():
        x = torch.randn(16, 32).to("lazuli")
        return torch.nn.functional.cross_entropy(model(x), x[:, :4].argmax(1))

    def step(_):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
        schedule.step()

    levels_off(step, steps)
    assert loss().item() < 0.5
    assert lazuli.metrics.counter("traces_compiled") <= 5


def shapes(count=5_000):
    weight = torch.randn(24, 24)
    on_device = weight.to("lazuli")

    order = torch.randperm(count).tolist()  # Otherwise the tensors themselves would grow.

    def step(i):
        x = torch.randn(1 + order[i - 1] % 71, 1 + order[i - 1] // 71, 24)
        got = (x.to("lazuli") @ on_device).softmax(-1).sum(0).cpu()
        torch.testing.assert_close(got, (x @ weight).softmax(-1).sum(0), rtol=1e-4, atol=1e-4)

    levels_off(step, count)
    assert lazuli.metrics.counter("traces_compiled") == count


def no_sync(operators=1_000_000):
    x = torch.zeros(8, dtype=torch.int64, device="lazuli")

    def step(_):
        nonlocal x
        x = (x + 1).flip(0)

    levels_off(step, operators // 2)
    assert x.tolist() == [operators // 2] * 8


def compile_seconds(layer, layers, rows):
    x, w = torch.ones(rows, 16).to("lazuli"), torch.ones(16, 16).to("lazuli")
    for _ in range(layers):
        x = layer(x, w)
    lazuli.metrics.reset()
    lazuli.sync()
    return lazuli.metrics.timer("compile")["total"]


def long_traces():
    lazuli.config.max_pending_ops = 10**6
    layers = {
        "elementwise": lambda x, w: (x * 0.5 + 1).tanh(),
        "layers": lambda x, w: x + (x @ w).softmax(1),
        "writes": lambda x, w: (x[3].add_(w[5]), x)[1],
    }
    for name, layer in layers.items():
        pairs = [[compile_seconds(layer, n, rows) for n in (500, 5_000)] for rows in range(16, 31)]
        short, long = map(statistics.median, zip(*pairs, strict=True))
        print(f"  {name}: {short * 1e3:.1f} ms; ten times as long, {long / short:.1f} times that")


RUNS = {run.__name__: run for run in (training, shapes, no_sync, long_traces)}

if __name__ == "__main__":
    if len(sys.argv) == 1:
        commands = ([sys.executable, "-m", "support.soak", name] for name in RUNS)
        sys.exit(max(abs(subprocess.call(command)) for command in commands))
    print(sys.argv[1], flush=True)
    # A small stack shows any recursion over a trace.
    threading.stack_size(1 << 20)
    ThreadPoolExecutor().submit(RUNS[sys.argv[1]]).result()
    assert lazuli.metrics.fallbacks() == {}
