"""Times one call in eager and on the device, in one process, and reports a table of such calls."""

import argparse
import copy
import logging
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

import lazuli
from _lazuli.bench import options


@dataclass
class Duel:
    name: str
    eager_seconds: float
    device_seconds: float
    agrees: bool = True

    @property
    def speed(self) -> float:
        return self.eager_seconds / self.device_seconds


def on_device(operands: Any) -> Any:
    def moved(operand: torch.Tensor | torch.nn.Module) -> torch.Tensor | torch.nn.Module:
        if isinstance(operand, torch.nn.Module):
            return copy.deepcopy(operand).to("lazuli")
        return operand.detach().to("lazuli").requires_grad_(operand.requires_grad)

    return tree_map_only((torch.Tensor, torch.nn.Module), moved, operands)


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    result = call()  # The device would not compute a result that nobody holds.
    lazuli.sync()
    elapsed = time.perf_counter() - start
    del result
    return elapsed


def duel(name: str, eager: Callable[[], object], device: Callable[[], object], rounds: int) -> Duel:
    """The best of each side's times. Both have been called before."""
    times = [(seconds(eager), seconds(device)) for _ in range(rounds)]
    return Duel(name, min(pair[0] for pair in times), min(pair[1] for pair in times))


def add_arguments(parser: argparse.ArgumentParser, least: float, repeat: int = 5) -> None:
    options.add_filter(parser)
    options.add_timing(parser, repeat)
    parser.add_argument(
        "--least", type=float, default=least, help="the speed to reach (default: %(default)s)"
    )


def run(duels: Iterable[Duel], parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    """Prints each duel as it ends. The status is 1 if one is too slow, or its results differ."""
    logging.getLogger("lazuli").setLevel(logging.ERROR)
    torch.set_num_threads(args.threads)
    done, faults = [], []
    with torch.no_grad():
        for row in duels:
            fault = "differs" if not row.agrees else "slow" if row.speed < args.least else ""
            print(
                f"{row.name:52} eager {row.eager_seconds * 1e3:7.2f} ms  "
                f"device {row.device_seconds * 1e3:7.2f} ms {row.speed:6.2f}x  {fault}".rstrip(),
                flush=True,
            )
            done.append(row)
            faults += [row] if fault else []
    if not done:
        parser.error(f"nothing that can be timed matches {args.filter.pattern!r}")
    mean = statistics.geometric_mean(row.speed for row in done)
    print(f"geometric mean {mean:.2f}x; {len(faults)} of {len(done)} differ or miss {args.least}x")
    return int(bool(faults))
