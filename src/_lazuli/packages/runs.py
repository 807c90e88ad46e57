"""Traces a call from some Python state, tells what it changes, and leaves the model as it was."""

import contextlib
import json
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from _lazuli.capture.variables import Variable
from _lazuli.fx.operators import is_view, value_of
from _lazuli.packages.bodies import Body, cut_into_bodies, is_arithmetic
from _lazuli.packages.calls import Call
from _lazuli.packages.memory import Memory, is_alike, is_real
from _lazuli.packages.nests import Path, differences, part_at, with_part
from _lazuli.packages.observing import Containers, ModelObserver, Stop
from _lazuli.packages.symbols import Sample, Symbols
from _lazuli.tracing.complex import InRealParts
from _lazuli.tracing.control import bodies_in_line
from _lazuli.tracing.fourier import CheckedIstft
from _lazuli.tracing.grouped import grouped_products
from _lazuli.tracing.recurrent import RecurrentAsLoops
from _lazuli.tracing.routines import BEGIN_BODY, END_BODY, ROUTINE
from _lazuli.tracing.trace import NotLoweredError, prepare, trace_shapes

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


class Task(NamedTuple):
    call: Call
    sample: Sample


class Run(NamedTuple):
    task: Task
    symbols: Symbols
    module: GraphModule
    body: Body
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


def _needs_no_lowering(node: Node) -> bool:
    value = value_of(node)
    is_complex_view = is_view(node.target) and any(
        x.is_complex() for x in tree_leaves([value, value_of(node.args[0])])
    )
    return is_arithmetic(node) or is_complex_view or node.target in (ROUTINE, BEGIN_BODY, END_BODY)


class Runner:
    def __init__(self) -> None:
        self.states: list[State] = []
        self.memory = Memory()
        self._containers = Containers()

    def run(self, task: Task, earlier: Sequence[Assignment], symbols: Symbols | None = None) -> Run:
        call, symbols = task.call, symbols or Symbols(task.sample)
        # FX wraps these while it traces, with bookkeeping that would pass for the model's state.
        unwrapped = {name: getattr(torch.nn.Module, name) for name in ("__call__", "__getattr__")}
        observer, thread = ModelObserver(self._containers), threading.get_ident()
        assignments: list[Assignment] = []
        edits: list[Edit] = []
        storages: list[int] = []

        # All of it happens under the tracer, whose own settings are variables too.
        def traced(*inputs: torch.Tensor) -> list[torch.Tensor]:
            with (
                mock.patch.multiple(torch.nn.Module, **unwrapped),
                bodies_in_line(lambda: threading.get_ident() == thread),
                InRealParts(),
                CheckedIstft(),
                RecurrentAsLoops(),
                assigned(earlier),
            ):
                try:
                    outputs = self._outputs(call, inputs, observer, storages)
                    assignments.extend((v, v.now()) for v in observer.changes())
                finally:
                    observer.restore()
                edits.extend(_edits_of(assignments, observer))
            return outputs

        try:
            with torch.compiler.set_stance("force_eager"):
                examples = [tensor for _, tensor in call.inputs]
                module, held = trace_shapes(
                    traced, examples, symbols.shapes, symbols.environment, grouped_products()
                )
            prepare(module.graph, _needs_no_lowering)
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
        constants = {
            n for n, t in held.items() if self.memory.storage_of(t) not in self.memory.written
        }
        return Run(
            task,
            symbols,
            module,
            cut_into_bodies(module.graph, constants),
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
