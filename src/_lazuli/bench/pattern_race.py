"""Times small patterns from real programs on the device against eager, and compares the results."""

import argparse
import functools
from typing import Any

import torch

from _lazuli.bench import duel
from _lazuli.bench.more_patterns import MORE_PATTERNS
from _lazuli.bench.patterns import PATTERNS, Pattern


def _agree(actual: Any, expected: Any) -> bool:
    if not isinstance(expected, torch.Tensor):
        return all(map(_agree, actual, expected))
    actual = actual.cpu()
    if actual.shape != expected.shape or not expected.is_floating_point():
        return torch.equal(actual, expected)
    tolerance = 2e-2 if expected.element_size() == 2 else 1e-3
    return bool((actual.double() - expected).norm() <= tolerance * expected.double().norm())


def _race(name: str, pattern: Pattern, rounds: int) -> duel.Duel:
    make, function = pattern
    torch.manual_seed(0)
    operands = make()
    eager, device = (functools.partial(function, *x) for x in (operands, duel.on_device(operands)))
    results = []
    for side in (device, eager):
        for _ in range(2):  # Compiles, and packs weights.
            duel.seconds(side)
        torch.manual_seed(1)
        results.append(side())
    agrees = _agree(*results)
    del results
    row = duel.duel(name, eager, device, rounds)
    row.agrees = agrees
    return row


def add_arguments(parser: argparse.ArgumentParser) -> None:
    duel.add_arguments(parser, least=0.9)
    parser.add_argument("--more", action="store_true", help="add the relatives of the patterns")


def main(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    offered = PATTERNS | (MORE_PATTERNS if args.more else {})
    chosen = filter(args.filter.search, offered)
    return duel.run((_race(name, offered[name], args.repeat) for name in chosen), parser, args)
