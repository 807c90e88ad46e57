"""Hands each event of the runtime to those who want it."""

import contextlib
from collections.abc import Callable, Iterator

from _lazuli import _C
from _lazuli.callbacks import hidden_from_dynamo
from _lazuli.observe.dumps import dump
from _lazuli.observe.explanation import Explanation
from _lazuli.observe.loops import LoopWatch

loops = LoopWatch()
compile_hooks: set[Callable[[_C.Event], None]] = {loops.note_compile}
_watching: list[Explanation] = []


@hidden_from_dynamo
def _listen(event: _C.Event) -> None:
    for explanation in list(_watching):
        explanation._add(event)
    dump(event)
    for hook in compile_hooks if event.first_run else ():
        hook(event)


def start() -> None:
    _C.set_listener(_listen)


@contextlib.contextmanager
def explain() -> Iterator[Explanation]:
    """Watches all threads, and says why each trace was cut and compiled. Print the result."""
    explanation = Explanation()
    _watching.append(explanation)
    _C.add_watchers(1)
    try:
        yield explanation
    finally:
        _C.add_watchers(-1)
        _watching.remove(explanation)
        explanation._close()
