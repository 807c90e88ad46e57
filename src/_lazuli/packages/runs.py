"""Traces a call from some Python state, tells what it changes, and leaves the model as it was."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.fx import GraphModule, Node

from _lazuli.capture.variables import Variable
from _lazuli.packages.calls import Call
from _lazuli.packages.memory import Memory, is_alike, is_real
from _lazuli.packages.nests import Path, differences, part_at, with_part
from _lazuli.packages.observing import Containers, ModelObserver, Stop
from _lazuli.tracing.trace import NotLoweredError, trace_for_ir

Assignment = tuple[Variable, Any]


class Edit(NamedTuple):
    """A part of a variable that a call has left changed."""

    variable: Variable
    path: Path
    old: Any
    new: Any
    variable_name: str
    affects_calls: bool

    @property
    def name(self) -> str:
        path, items = list(self.path), self.variable.before
        if path and self.variable.is_sequence and isinstance(self.variable.holder, dict):
            path[0] = items[path[0] % (len(items) // 2)]  # Its keys, and then its values.
        return ".".join(map(str, [self.variable_name, *path])).lstrip(".")


class State(NamedTuple):
    """A part of a variable that calls assign anew. A package writes into `tensor` instead."""

    edit: Edit
    tensor: torch.Tensor


class Run(NamedTuple):
    module: GraphModule
    held: dict[Node, torch.Tensor]
    structure: str
    output_names: list[str]
    assignments: list[Assignment]  # They repeat what it did to Python's state.
    edits: list[Edit]
    storages: list[int]  # For each state, the storage that eager's variable would now hold.
    observer: ModelObserver


@contextlib.contextmanager
def assigned(assignments: Sequence[Assignment]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for variable, value in assignments:
            undo.callback(variable.set, variable.now())
            variable.set(value)
        yield


def _edits_of(assignments: list[Assignment], observer: ModelObserver) -> list[Edit]:
    def is_fresh(value: Any) -> bool:
        return id(value) not in observer.outside

    return [
        Edit(variable, path, old, new, observer.name_of(variable), observer.affects_calls(variable))
        for variable, after in assignments
        for path, old, new in differences(variable.before, after, is_fresh)
        # A later call is refused if it uses a fake, so one is as good as another.
        if is_real(old) or not is_alike(old, new)
    ]


class Runner:
    def __init__(self) -> None:
        self.states: list[State] = []
        self.memory = Memory()
        self._containers = Containers()

    def run(self, call: Call, earlier: Sequence[Assignment]) -> Run:
        # FX wraps these while it traces, with bookkeeping that would pass for the model's state.
        unwrapped = {name: getattr(torch.nn.Module, name) for name in ("__call__", "__getattr__")}
        observer = ModelObserver(self._containers)
        assignments: list[Assignment] = []
        edits: list[Edit] = []
        storages: list[int] = []

        # All of it happens under the tracer, whose own settings are variables too.
        def traced(*inputs: torch.Tensor) -> list[torch.Tensor]:
            with mock.patch.multiple(torch.nn.Module, **unwrapped), assigned(earlier):
                try:
                    outputs = self._outputs(call, inputs, observer, storages)
                    assignments.extend((v, v.now()) for v in observer.changes())
                finally:
                    observer.restore()
                edits.extend(_edits_of(assignments, observer))
            return outputs

        try:
            with torch.compiler.set_stance("force_eager"):
                module, held = trace_for_ir(traced, [tensor for _, tensor in call.inputs])
        except NotLoweredError as error:
            if not observer.obstacle:
                raise ValueError(f"cannot package {error}") from None
        except (Stop, Exception):
            if not observer.obstacle:
                raise
        finally:
            self._containers.restore_orders()
        if observer.obstacle:
            raise ValueError(
                f"cannot package the model: {observer.obstacle}, which may give something else at "
                "each call. Make what it gives an input"
            )
        return Run(
            module,
            held,
            json.dumps(call.structure),
            call.output_names,
            assignments,
            edits,
            storages,
            observer,
        )

    def _outputs(
        self,
        call: Call,
        inputs: Sequence[torch.Tensor],
        observer: ModelObserver,
        storages: list[int],
    ) -> list[torch.Tensor]:
        """Afterwards each state is back in its variable, and holds what was assigned to that."""
        memory = self.memory
        with memory.watching(observer):
            results = call(inputs, observer.run)
        outputs = [memory.data_of(x).clone(memory_format=torch.contiguous_format) for x in results]
        copies = [(x, new.clone()) for x in inputs if (new := memory.data_of(x)) is not x]
        for (variable, path, *_), state in self.states:
            new = part_at(variable.now(), path)
            storages.append(memory.storage_of(new if is_alike(state, new) else state))
            if new is not state and is_alike(state, new):
                copies.append((state, memory.data_of(new).clone()))
                variable.set(with_part(variable.now(), path, state))
        for tensor, new in copies:
            tensor.copy_(new)
        return outputs
