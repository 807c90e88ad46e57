"""Hands each event of the runtime to those who want it."""

import contextlib
from collections.abc import Callable, Iterator

from _lazuli import _C
from _lazuli.callbacks import hidden_from_dynamo
from _lazuli.observe.account import take_entries
from _lazuli.observe.dumps import dump
from _lazuli.observe.explanation import Explanation
from _lazuli.observe.loops import LoopWatch

loops = LoopWatch()
compile_hooks: set[Callable[[_C.Event], None]] = {loops.note_compile}
_watching: list[Explanation] = []


@hidden_from_dynamo
def _listen(event: _C.Event) -> None:
    if event.is_watched:
        entries = take_entries()
        for explanation in list(_watching):
            explanation._add(event, entries)
        dump(event)
    for hook in compile_hooks if event.first_run else ():
        hook(event)


def _settle() -> None:
    """Hands out the time since the last step, before the watchers change."""
    _C.reach_line()
    entries = take_entries()
    for explanation in list(_watching):
        explanation._enter(entries)


def start() -> None:
    _C.set_listener(_listen)


@contextlib.contextmanager
def explain() -> Iterator[Explanation]:
    """Watches all threads, and says where the time went and why. Print the result."""
    _C.add_watchers(1)
    _settle()
    explanation = Explanation()
    _watching.append(explanation)
    try:
        yield explanation
    finally:
        _settle()
        _C.add_watchers(-1)
        _watching.remove(explanation)
        explanation._close()
