"""Warns, once, of a loop that loses a good part of its time to compiling."""

import contextlib
import contextvars
import logging
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from _lazuli import _C
from _lazuli.observe import patterns
from _lazuli.observe.causes import CAUSES, HABITS, LEAST_SHARE, Cause
from _lazuli.observe.difference import EVICTION, first_difference, share
from _lazuli.observe.outline import Outline
from _lazuli.observe.places import Place, at
from _lazuli.observe.words import duration
from _lazuli.settings import Config

# A healthy loop compiles its first step, its second, and perhaps a short batch and an evaluation.
_COMPILES = 8
_COMPILES_ON_XLA = 4  # Each takes seconds there.
_LINES_KEPT = 16

_is_generating = contextvars.ContextVar("is_generating", default=False)
is_generating = _is_generating.get


@contextlib.contextmanager
def generating() -> Iterator[None]:
    """Marks what this thread does inside Transformers' `generate`."""
    before = _is_generating.set(True)
    try:
        yield
    finally:
        _is_generating.reset(before)


class _Compile(NamedTuple):
    outline: Outline
    start_ns: int
    nanoseconds: int
    follows: Outline | None  # The last compile before it, at any line.


def _cause(compiles: deque[_Compile], was_evicted: bool) -> tuple[Cause, str] | None:
    """None if the last two are different work."""
    older, old, new = (compile.outline for compile in list(compiles)[-3:])
    follows = compiles[-1].follows
    if was_evicted:
        return CAUSES["eviction"], EVICTION.what
    # Such traces are as long as any can be, and comparing two takes longer than compiling them.
    if new.ending.cause == "bound":
        return CAUSES["cut"], "the bound cuts the work at another place each time"
    if follows and follows.ending.cause == "library" and patterns.ends_in_routing(follows):
        return HABITS["routing"], f"{follows.ending.operator}{at(follows.ending.place)} gives sizes"
    if share(old.places, new.places) < 0.5:
        return None
    found = first_difference(old, new)
    growth = patterns.growth(old, new, found)
    if growth and patterns.growth(older, old, first_difference(older, old)):
        return HABITS["growing_cache"], growth[1]
    if patterns.continues(older, old) and patterns.continues(old, new):
        return None  # The pieces of one step, each of which compiles once.
    return CAUSES[found.cause], found.what


class LoopWatch:
    def __init__(self) -> None:
        self._by_place: dict[Place, deque[_Compile]] = {}
        self._last: Outline | None = None
        self._has_warned = False

    def reset(self) -> None:
        self._by_place.clear()
        self._last = None
        self._has_warned = False

    def note_compile(self, event: _C.Event) -> None:
        # Each new length of a prompt compiles, and there is nothing for the user to do about it.
        if self._has_warned or is_generating():
            return
        new = Outline(event)
        compiles = self._by_place.pop(new.ending.place, None) or deque(maxlen=_COMPILES)
        compiles.append(_Compile(new, event.compile_start_ns, event.compile_ns, self._last))
        self._last = new
        # The first would have to be compiled anyway.
        first, *others = compiles
        lost = sum(compile.nanoseconds for compile in others)
        passed = event.start_ns + event.run_ns - first.start_ns - first.nanoseconds
        usual = _COMPILES_ON_XLA if Config().backend == "xla" else _COMPILES
        if len(compiles) < usual or lost < LEAST_SHARE * passed:
            self._by_place[new.ending.place] = compiles
            for place in list(self._by_place)[:-_LINES_KEPT]:
                self._by_place.pop(place, None)
        elif found := _cause(compiles, event.was_evicted):
            self.reset()
            self._has_warned = True
            cause, what = found
            logging.getLogger("lazuli").warning(
                "lazuli: the step ended by %s keeps compiling, which took %s of the last %s. "
                "The cause is %s: %s. %s lazuli.explain() tells more.",
                *(new.ending, duration(lost / 1e9), duration(passed / 1e9)),
                *(cause.title, what, cause.advice),
            )
