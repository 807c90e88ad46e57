"""Traces a model until each point of a grid has a trace that holds for it.

A trace has symbols for its sizes, and its guards say for which of their values the model's Python
takes the same way. So does a trace that raises, whose points the package then refuses.
"""

import dataclasses
import logging

from _lazuli.packages.calls import Call
from _lazuli.packages.grids import Grid, Point
from _lazuli.packages.progress import progress
from _lazuli.packages.runs import Run, Runner, Task
from _lazuli.packages.symbols import Sample, Symbols

# A trace takes as long as planning some hundred shapes.
MOST_TRACES = 512
# The edges of a grid take a few traces that hold for few points. More than these show a pattern.
_TRACES_BEFORE_JUDGING, _TRACES_JUDGED = 24, 8


@dataclasses.dataclass
class Family:
    """Examples that differ only in sizes of one grid."""

    call: Call
    grid: Grid
    examples: list[Point]


class _Covering:
    def __init__(self, family: Family, runner: Runner) -> None:
        self._family, self._runner = family, runner
        self.runs: list[Run] = []
        self.left = family.grid.points()
        self.refused: list[tuple[Point, int, Exception]] = []
        self._counts: list[int] = []
        self._cause = ""  # Why the last trace with symbols failed.

    def step(self) -> int:
        """Returns how many more points it has dealt with."""
        examples = [point for point in self._family.examples if point in self.left]
        # From the middle, where the trace that holds for most points is.
        point = examples[0] if examples else self.left[len(self.left) // 2]
        symbols, error = self._trace(Sample(self._family.grid, point))
        if error and symbols.environment and (examples or 0 not in point):
            # Unless it fails on numbers too, something in the model takes no symbols.
            self._cause = str(error).partition("\n")[0]
            on_numbers, again = self._trace(Sample(self._family.grid, point, is_symbolic=False))
            symbols, error = (symbols if type(again) is type(error) else on_numbers), again
        if error and (examples or (str(error).startswith("cannot package") and 0 not in point)):
            if not examples:
                error.add_note(f"That is for {self._family.grid.text_of(point)}.")
            raise error
        done = {point} | set(symbols.holding(self.left))
        if error:
            done -= set(self._family.examples)
            self.refused.append((point, len(done), error))
        self.left = [each for each in self.left if each not in done]
        self._counts.append(len(done))
        self._refuse_if_endless(symbols)
        return len(done)

    def _trace(self, sample: Sample) -> tuple[Symbols, Exception | None]:
        symbols = Symbols(sample)
        try:
            self.runs.append(self._runner.run(Task(self._family.call, sample), [], symbols))
        except Exception as error:
            return symbols, error
        return symbols, None

    def _refuse_if_endless(self, symbols: Symbols) -> None:
        if len(self._counts) < _TRACES_BEFORE_JUDGING:
            return
        expected = len(self._counts) + len(self.left) // max(self._counts[-_TRACES_JUDGED:])
        if expected > MOST_TRACES:
            where = symbols.last_decision()
            why = f", as at {where}" if where else self._cause and f" ({self._cause})"
            raise ValueError(
                "cannot package so many shapes of a model whose Python needs each size as a number"
                f"{why}: that takes about {expected:,} traces, and the "
                f"limit is {MOST_TRACES}. Narrow its Dims, or give it one example for each shape"
            )


def covering_runs(family: Family, runner: Runner) -> list[Run]:
    covering = _Covering(family, runner)
    with progress(len(covering.left), "tracing") as bar:
        while covering.left:
            bar.update(covering.step())
    # A Dim starts at 0 unless it is told otherwise, and few models take an empty tensor.
    for point, count, error in covering.refused:
        if 0 not in point:
            logging.getLogger("lazuli").warning(
                "lazuli: the package refuses %d shapes for which the model raises, as for %s: %s",
                *(count, family.grid.text_of(point), str(error).partition("\n")[0]),
            )
    return covering.runs
