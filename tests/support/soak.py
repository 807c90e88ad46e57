"""Long runs, each in its own process: python -m support.soak [NAME]"""

import resource
import statistics
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch

import lazuli

# What the last quarter of a run may add to the resident memory.
LEVEL_BYTES = 4 << 20
# What ten times the operators may cost. A long trace outgrows the processor's caches, so it is more
# than 10; a quadratic walk makes it up to 100.
LINEAR_GROWTH = 18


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


def chain(layer):
    def program(n, width):
        x, w = torch.ones(width, 16).to("lazuli"), torch.ones(16, 16).to("lazuli")
        for _ in range(n):
            x = layer(x, w)
        return x

    return program


def slices_of_a_stack(n, width):
    stack = torch.stack([row.tanh() for row in torch.ones(n, width).to("lazuli")])
    return sum(stack[i].square().sum() for i in range(n))


def fused_optimizer(n, width):
    weights = [torch.ones(width).to("lazuli").requires_grad_() for _ in range(n // 4)]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    torch.optim.AdamW(weights, fused=True).step()
    return weights


def recurrent_training(n, width):
    x = torch.ones(n // 8, 2, width).to("lazuli").requires_grad_()
    torch.nn.LSTM(width, 16, device="lazuli")(x)[0].square().sum().backward()
    return x.grad


def first_step_seconds(program, n, width):
    """CPU time, which other processes do not disturb. Each new width is a new trace."""
    compiled, start = lazuli.metrics.counter("traces_compiled"), time.process_time()
    result = program(n, width)
    lazuli.sync()
    seconds = time.process_time() - start
    assert result is not None
    assert lazuli.metrics.counter("traces_compiled") > compiled
    return seconds


def long_traces():
    lazuli.config.max_pending_ops = 10**6
    torch.set_num_threads(1)  # Waiting threads spin, and that counts as CPU time.
    programs = {
        "elementwise": chain(lambda x, w: (x * 0.5 + 1).tanh()),
        "layers": chain(lambda x, w: x + (x @ w).softmax(1)),
        "writes": chain(lambda x, w: (x[3].add_(w[5]), x)[1]),
    } | {run.__name__: run for run in (slices_of_a_stack, fused_optimizer, recurrent_training)}
    growths = []
    for name, program in programs.items():
        pairs = [[first_step_seconds(program, n, w) for n in (500, 5_000)] for w in range(17, 22)]
        short, long = map(statistics.median, zip(*pairs, strict=True))
        growths.append(long / short)
        print(f"  {name}: {short * 1e3:.1f} ms; ten times as long, {long / short:.1f} times that")
    assert max(growths) < LINEAR_GROWTH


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
