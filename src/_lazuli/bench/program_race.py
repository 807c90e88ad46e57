"""Times ordinary programs, whose shapes keep changing, on the device against eager."""

import argparse
import math
import random
import time
import warnings
from collections.abc import Sequence

import torch
import transformers as hf

import lazuli
from _lazuli.bench import duel, options
from _lazuli.bench.more_programs import MORE_PROGRAMS
from _lazuli.bench.programs import PROGRAMS, Program, Step

_WARM_UP = 4
# Some programs outgrow their tensors later.
_MOST_STEPS = 200
_SECONDS_OF_A_TURN = 0.1
_LONGEST_TURN = 20


def sides(program: Program) -> list[Step]:
    """Eager's and the device's."""
    made = []
    for device in ("cpu", "lazuli"):
        torch.manual_seed(0)
        made.append(program(device))
    return made


def timed(step: Step, numbers: Sequence[int]) -> tuple[float, list[float]]:
    seconds, results = 0.0, []
    for number in numbers:
        random.seed(number)
        torch.default_generator.manual_seed(number)
        start = time.perf_counter()
        results.append(step(number))
        lazuli.sync()
        seconds += time.perf_counter() - start
    return seconds, results


def _share_within(tolerance: float, wanted: list[float], got: list[float]) -> float:
    pairs = zip(wanted, got, strict=True)
    return sum(math.isclose(*pair, rel_tol=tolerance, abs_tol=1e-5) for pair in pairs) / len(got)


@torch.enable_grad()
def _race(name: str, program: Program, seconds: int) -> duel.Duel:
    """The sides take turns on the same steps, none of which has run before."""
    both = sides(program)
    agrees = _share_within(5e-3, *(timed(side, range(_WARM_UP))[1] for side in both)) == 1
    totals, results = [0.0, 0.0], [list[float](), list[float]()]
    done, turn = _WARM_UP, 1
    while sum(totals) < seconds and done < _MOST_STEPS:
        for which, side in enumerate(both):
            taken, numbers = timed(side, range(done, done + turn))
            totals[which] += taken
            results[which] += numbers
        done += turn
        turn = max(1, min(_LONGEST_TURN, int(_SECONDS_OF_A_TURN * len(results[0]) / totals[0])))
    # Rounding adds up over many steps, and may turn a choice.
    agrees &= _share_within(0.05, *results) >= 0.8
    return duel.Duel(name, totals[0] / len(results[0]), totals[1] / len(results[1]), agrees)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    duel.add_arguments(parser, least=0.95, repeat=0)
    parser.add_argument("--more", action="store_true", help="race the ten from other fields")
    parser.add_argument(
        "--seconds", type=options.positive, default=6, help="for each (default: %(default)s)"
    )


def main(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    warnings.simplefilter("ignore")
    hf.logging.set_verbosity_error()
    offered = MORE_PROGRAMS if args.more else PROGRAMS
    chosen = filter(args.filter.search, offered)
    return duel.run((_race(name, offered[name], args.seconds) for name in chosen), parser, args)
