"""What an explanation has found, as the plain records that the summary and the page show."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from _lazuli.observe.difference import Difference
from _lazuli.observe.outline import Ending, Outline


@dataclass
class Kernel:
    name: str
    origins: list[int]
    flops: float
    bytes: float
    nanoseconds: int = 0


@dataclass(eq=False)
class Trace:
    """One distinct trace. `ended_by` and `line` tell of its first run."""

    number: int
    operators: int
    ended_by: str
    line: str
    _key: int = field(repr=False)
    _outline: Outline = field(repr=False)
    _kernels: list[Kernel] = field(repr=False)
    _endings: Counter[Ending] = field(repr=False, default_factory=Counter)
    runs: int = 0
    compiles: int = 0
    compile_seconds: float = 0
    run_seconds: float = 0

    @property
    def fallbacks(self) -> dict[str, int]:
        """Its calls that fall back in one run, and the one that ended it."""
        ending = self._outline.ending
        ended = Counter([ending.operator] if ending.cause == "fallback" else [])
        return dict(self._outline.fallbacks() + ended)


@dataclass(frozen=True)
class Recompile:
    """A compile of `trace` that `earlier`, the nearest trace before it, did not spare."""

    trace: Trace
    earlier: Trace
    cause: str
    line: str
    difference: str
    advice: str
    _found: Difference = field(repr=False)


class Span(NamedTuple):
    trace: Trace
    is_compile: bool
    start_ns: int
    nanoseconds: int


class Findings(NamedTuple):
    traces: list[Trace]
    recompiles: list[Recompile]
    fallbacks: dict[str, int]
    spans: list[Span]
