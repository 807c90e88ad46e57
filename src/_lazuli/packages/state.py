"""Finds a model's state, and shows that its later calls do what its first ones do.

A tensor that calls assign anew becomes state. Whatever else they change has to come to rest, or
to count for nothing, and must never alter a graph.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NoReturn, Self

from _lazuli.observe.places import at
from _lazuli.packages.memory import is_alike, is_real
from _lazuli.packages.nests import part_at, parts_of, with_part
from _lazuli.packages.observing import Stop
from _lazuli.packages.runs import Assignment, Edit, Run, Runner, State, assigned
from _lazuli.tracing.trace import identity

# One call sets flags, one shows which numbers go on changing, and two pass those on to others.
_MOST_TURNS = 5


class _Unknown:
    """Stands for every value of a counter. It can be counted on, and printed, but not used."""

    def _count(self, other: object) -> Self:
        if not isinstance(other, int | float | _Unknown):
            raise Stop
        return self

    def _use(self, *_: object) -> NoReturn:
        raise Stop

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = _count
    __bool__ = __index__ = __float__ = __hash__ = __mod__ = __floordiv__ = __and__ = _use
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _use

    def __format__(self, _: str) -> str:
        return "?"


_UNKNOWN = _Unknown()


def _refusal(edits: Sequence[Edit]) -> ValueError:
    edits = [edit for edit in edits if edit.affects_calls] or edits
    written = [edit for edit in edits if edit.variable.place.innermost] or edits
    names = ", ".join(dict.fromkeys(edit.name for edit in written))
    places = ", ".join(dict.fromkeys(str(edit.variable.place) for edit in written))
    return ValueError(
        f"cannot package a model whose next call depends on its change of {names}. That happens"
        f"{at(places) or ' in each call'}. Keep state in tensors of a fixed shape; if it only "
        "fills a cache, call the model first"
    )


def _contents(run: Run) -> Any:
    literals, outside = [], []
    for node, tensor in run.held.items():
        if tensor is getattr(run.module, str(node.target)):
            literals.append(tensor.tolist())
        else:
            outside.append(identity(tensor))
    return run.module.code, repr(literals), outside, run.structure, set(run.symbols.guards())


def _with_twins(edit: Edit) -> list[Edit]:
    """In a window that starts as `[zeros] * n`, a call seems to move only the last."""
    if not edit.path:
        return [edit]
    *path, _ = edit.path
    parts = parts_of(part_at(edit.variable.before, tuple(path)))
    return [edit._replace(path=(*path, key)) for key, part in parts.items() if part is edit.old]


def _add_states(runs: Sequence[Run], runner: Runner, start: list[Assignment]) -> bool:
    """Whether there are new ones. It adds to `start` what puts them in their variables."""
    known = {id(state.tensor) for state in runner.states}
    edits = [e for run in runs for e in run.edits if is_real(e.old) and is_alike(e.old, e.new)]
    # One that no call uses is no state: `weight_norm` derives its weight before each use.
    used = {identity(tensor) for run in runs for tensor in run.held.values()}
    used |= {identity(edit.new) for edit in edits}  # It moves to another variable.
    edits = [
        e for e in edits if e.variable.put and identity(e.old) in used and id(e.old) not in known
    ]
    for edit in itertools.chain.from_iterable(map(_with_twins, edits)):
        with assigned(start):
            value = edit.variable.now()
            if part_at(value, edit.path) is edit.old:
                # A copy, since another variable may hold the same tensor and keep it.
                state = edit.old.detach().clone()
                runner.states.append(State(edit, state))
                start.append((edit.variable, with_part(value, edit.path, state)))
    return len(runner.states) > len(known)


def _with_unknown_counters(run: Run) -> list[Assignment]:
    values = dict(run.assignments)
    for variable, path, old, new, *_ in run.edits:
        if isinstance(new, int | float) and isinstance(old, int | float):
            values[variable] = with_part(values[variable], path, _UNKNOWN)
    return list(values.items())


def _check_later_calls(runs: Sequence[Run], runner: Runner, start: list[Assignment]) -> None:
    """There and back, so that each example comes after every other, and after itself."""
    history, blamed = list(start), list(runs[0].edits)
    for step, i in enumerate([*range(len(runs)), *reversed(range(len(runs) - 1))]):
        for turn in range(_MOST_TURNS):
            try:
                run = runner.run(runs[i].task, history) if step or turn else runs[0]
            except (Stop, Exception) as error:
                raise _refusal(blamed) from error
            if _contents(run) != _contents(runs[i]):
                raise _refusal(blamed)
            history += _with_unknown_counters(run) if turn else run.assignments
            blamed += run.edits
            if not any(edit.affects_calls for edit in run.edits):
                break
        else:
            raise _refusal(run.edits)


def _check_memory(runs: Sequence[Run], runner: Runner) -> None:
    """State has memory of its own, where eager's variables may share theirs."""
    memory, states = runner.memory, runner.states
    own = [memory.storage_of(state.tensor) for state in states]
    for storage, place in memory.fixed.items():
        if storage in memory.written or storage in own:
            raise ValueError(
                f"cannot package the values that are taken{at(place)}, which the model changes. "
                "Keep state in tensors, and use only operators on it"
            )
    others = {memory.storage_of(t) for run in runs for t in run.held.values()} - set(own)
    first = [memory.storage_of(state.edit.old) for state in states]
    for storages in (first, *(run.storages for run in runs)):
        for state, mine, storage in zip(states, own, storages, strict=True):
            is_shared = storage in others or storages.count(storage) > 1
            if is_shared and memory.written & ({mine} | {storage} & others):
                raise ValueError(
                    f"cannot package {state.edit.name}, which is assigned"
                    f"{at(state.edit.variable.place)}: it shares its memory with another tensor, "
                    "and the model writes to one of them. Give it a clone"
                )


def checked_runs(runs: list[Run], runner: Runner) -> list[Run]:
    """For each run from the model's own state, one that holds for any order of calls."""
    start: list[Assignment] = []
    # Variables that began with one tensor may turn out to differ once they have their copies.
    while _add_states(runs, runner, start):
        runs = [runner.run(run.task, start) for run in runs]
    if any(run.edits for run in runs):
        _check_later_calls(runs, runner, start)
    _check_memory(runs, runner)
    return runs
