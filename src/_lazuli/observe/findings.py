"""What an explanation has found, as the plain records that the summary and the page show."""

import enum
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from _lazuli.observe.difference import Difference
from _lazuli.observe.outline import Ending, Outline
from _lazuli.observe.places import Place


class Part(enum.Enum):
    """Of the wall time. The values are the keys of `Explanation.seconds`."""

    PYTHON = "python"
    COMPILING = "compiling"
    KERNELS = "kernels"
    LIBRARY = "library_calls"
    FALLBACKS = "fallbacks"
    WATCHING = "watching"


@dataclass
class Cost:
    """What one kernel, operator or pause has taken at one line, in all."""

    part: Part
    name: str
    place: Place
    calls: int = 0
    seconds: float = 0
    flops: float = 0
    bytes: float = 0
    needless_bytes: float = 0  # Of those, what its operators did not have to touch.

    @property
    def needless_seconds(self) -> float:
        return self.seconds * self.needless_bytes / max(self.bytes, 1)

    def add(self, calls: int, seconds: float) -> None:
        self.calls += calls
        self.seconds += seconds


@dataclass
class Kernel:
    name: str
    origins: list[int]
    flops: float
    bytes: float
    nanoseconds: int = 0


@dataclass(frozen=True)
class Collective:
    """An exchange between XLA's devices. `bytes` are what each device gets from it in one run."""

    kind: str
    bytes: int
    operator: str
    line: str
    _place: Place = field(repr=False)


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
    _bytes_taken: int = field(repr=False, default=0)
    collectives: list[Collective] = field(repr=False, default_factory=list)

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
    _run: int = field(repr=False, default=0)  # Which of the trace's runs it came before.


@dataclass(frozen=True)
class Advice:
    """A cure that would save up to `seconds`, which are this `share` of the time."""

    cause: str
    line: str
    seconds: float
    share: float
    title: str
    evidence: str
    cure: str


class Step(NamedTuple):
    """One run of a trace, with what it took to get there."""

    trace: Trace
    run: int  # Counted from 0 for each trace.
    ending: Ending
    is_new: bool  # It was compiled for this run, or ATen ran it without having done so before.
    is_generating: bool
    is_backward_graph: bool
    calls_before: list[tuple[str, Place]]  # The library calls since the last step.
    recording_seconds: float
    tracing_seconds: float
    compile_seconds: float
    replay_seconds: float

    @property
    def has_sparse_tensors(self) -> bool:
        return any("sparse" in operator for operator, _ in self.calls_before)


class Memory(NamedTuple):
    """In bytes, during one run."""

    trace: Trace
    inputs: int
    results: int
    work: int

    @property
    def total(self) -> int:
        return self.inputs + self.results + self.work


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
    steps: list[Step]
    seconds: dict[Part, float]
    tracing_seconds: float  # Of the compiling.
    start_up_seconds: float  # Of the Python, in a whole script.
    costs: list[Cost]  # Of kernels and calls, the largest first.
    pauses: list[Cost]
    memory: Memory | None
    threads: int

    @property
    def total_seconds(self) -> float:
        """What it would have taken unwatched."""
        return sum(self.seconds.values()) - self.seconds[Part.WATCHING]

    @property
    def working_seconds(self) -> float:
        """What a saving is measured against."""
        return self.total_seconds - self.start_up_seconds
