"""A trace as plain data, to compare and to show."""

import enum
import functools
from collections import Counter
from typing import NamedTuple

from _lazuli import _C
from _lazuli.observe.places import Place, at
from _lazuli.xla.tiling import Text

_ENDINGS = {
    "sync": "sync()",
    "host_read": "a host read (.item(), .cpu(), print)",
    "host_write": "a write from the host",
    "optimizer": "the optimizer",
    "bound": "the bound on pending work",
    "check": "a check of indices or divisors",
    "library": "{operator}, which runs at once",
    "fallback": "a fallback, {operator},",
    "collective": "a collective",
    "thread": "another thread's use of one of its tensors",
    "capture": "a captured call",
    "compile": "torch.compile",
    "compile_input": "a torch.compile graph that reads it",
}


class Ending(NamedTuple):
    cause: str
    operator: str
    place: Place

    @classmethod
    def of(cls, event: _C.Event) -> "Ending":
        return cls(event.cause.name.lower(), event.operator, Place(*event.source[:2]))

    @property
    def line(self) -> str:
        return self.place.line

    @property
    def is_chosen(self) -> bool:
        """Whether it is the end of the program's own step, rather than a cut through one."""
        return self.cause in ("sync", "optimizer", "capture")

    def __str__(self) -> str:
        return (_ENDINGS[self.cause].format(operator=self.operator) + at(self.place)).rstrip(",")


class Phase(enum.IntEnum):
    FORWARD = 0
    BACKWARD = 1
    ZERO_GRAD = 2
    OPTIMIZER = 3


class Layout(NamedTuple):
    dtype: str
    sizes: str
    strides: str

    def __str__(self) -> str:
        return f"{self.dtype}[{self.sizes}]"


class Signature(NamedTuple):
    operator: str
    falls_back: bool
    layouts: tuple[Layout, ...]  # Of its operands, then of its results.
    written: tuple[bool, ...]  # For each operand.
    options: tuple[str, ...]
    params: tuple[tuple[str, bool], ...]  # A label, and whether it is a float.
    touched_bytes: float  # The least that it has to read and write.


class Call(NamedTuple):
    signature: Signature
    slots: list[int]  # The storage of each layout.
    first_param: int
    place: Place
    phase: int

    @property
    def operator(self) -> str:
        return self.signature.operator

    @property
    def site(self) -> tuple[str, str]:
        """It is the same for calls that do the same work, whoever has called their library."""
        return self.operator, self.place.innermost

    def written_slots(self) -> list[int]:
        written = self.signature.written
        return [slot for i, slot in enumerate(self.slots) if i >= len(written) or written[i]]

    def __str__(self) -> str:
        operands = self.signature.layouts[: len(self.signature.written)]
        options = [option for option in self.signature.options if "=<" not in option]
        return f"{self.operator}({', '.join(map(str, [*operands, *options]))})"


class Slot(NamedTuple):
    bytes: int
    is_input: bool
    is_output: bool
    is_trained: bool
    is_donated: bool
    sharding: Text | None


class Outline:
    """`before` is the trace that had run just before this one first did."""

    def __init__(self, event: _C.Event, before: "Outline | None" = None) -> None:
        self.snapshot = event.snapshot
        self.ending = Ending.of(event)
        self.before = before

    @functools.cached_property
    def calls(self) -> list[Call]:
        signature = functools.cache(
            lambda raw: Signature(*raw)._replace(layouts=tuple(map(Layout._make, raw[2])))
        )
        place = functools.cache(lambda lines: Place(*lines).called_from(self.ending.line))
        return [
            Call(signature(raw), slots, first_param, place(source[:2]), source[2])
            for raw, slots, first_param, source in self.snapshot.calls()
        ]

    @functools.cached_property
    def slots(self) -> list[Slot]:
        return list(map(Slot._make, self.snapshot.slots()))

    @functools.cached_property
    def places(self) -> Counter[tuple[str, str]]:
        """How often each line calls each operator."""
        return Counter(call.site for call in self.calls)

    @functools.cached_property
    def signatures(self) -> Counter[Signature]:
        return Counter(call.signature for call in self.calls)

    @functools.cached_property
    def makers(self) -> dict[int, Call]:
        """The first call that writes each slot."""
        return {slot: call for call in reversed(self.calls) for slot in call.written_slots()}

    def input_number(self, slot: int) -> int:
        return sum(other.is_input for other in self.slots[:slot])

    def fallbacks(self) -> Counter[str]:
        return Counter(call.operator for call in self.calls if call.signature.falls_back)
