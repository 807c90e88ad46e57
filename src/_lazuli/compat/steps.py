"""Ends steps, and runs the closures that wait for that."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from _lazuli import _C
from _lazuli.compat.eager import eager_mode_context
from _lazuli.observe.listener import explain

_closures: list[tuple[Callable[..., Any], Sequence[Any]]] = []
steps_marked = 0


def add_step_closure(
    closure: Callable[..., Any], args: Sequence[Any] = (), run_async: bool = False
) -> None:
    _closures.append((closure, args))


def wait_device_ops(devices: Sequence[str] = ()) -> None:
    _C.wait_for_back_end()


def mark_step(wait: bool = False, reset_scope: bool = True) -> None:
    global steps_marked
    steps_marked += 1
    _C.sync()
    if wait:
        wait_device_ops()
    waiting = _closures.copy()
    _closures.clear()
    for closure, args in waiting:
        closure(*args)


def compile(
    f: Callable[..., Any] | None = None,
    full_graph: bool = False,
    name: str | None = None,
    max_different_graphs: int | None = None,
) -> Any:
    """A context, or `f` in that context, whose work is a step of its own."""
    title = name or getattr(f, "__name__", "the step")
    seen: set[tuple[int, ...]] = set()

    @contextlib.contextmanager
    def limits() -> Iterator[None]:
        with explain() as explanation:
            yield
        for trace in explanation.traces if full_graph else ():
            if trace.ended_by not in ("sync", "optimizer", "collective", "check"):
                raise RuntimeError(f"{title} is not one graph: {trace._outline.ending} cut it")
        seen.add(tuple(trace._key for trace in explanation.traces))
        if max_different_graphs is not None and len(seen) > max_different_graphs:
            raise RuntimeError(f"{title} has made more than {max_different_graphs} graphs")

    @contextlib.contextmanager
    def step() -> Iterator[None]:
        _C.sync()
        limited = full_graph or max_different_graphs is not None
        with eager_mode_context(False), limits() if limited else contextlib.nullcontext():
            try:
                yield
            finally:
                mark_step()

    return step() if f is None else step()(f)
