"""Traces one call on fake tensors.

torch.export would not do: it drops assignments to buffers and checks whose result is unused, and
cannot name a function's lines.
"""

import contextlib
import operator
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._export.utils import _compiling_state_context
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch.fx import Graph, GraphModule, Node, traceback
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from _lazuli.fx.decompositions import decompositions, replace_prims
from _lazuli.fx.operators import ENUMERATIONS, aten, is_compilable
from _lazuli.observe.places import at, place_in
from _lazuli.tracing.assertions import CheckedOneHot, Table, assertion, with_assertions
from _lazuli.tracing.rng import WITHOUT_RNG, is_seeded
from _lazuli.tracing.views import plain_form, view_copies

_LIBRARIES = tuple(
    folder + os.sep
    for folder in (os.path.dirname(torch.__file__), os.path.dirname(os.path.dirname(__file__)))
)

COMPLEX = (torch.complex64, torch.complex128)


class NotLoweredError(ValueError):
    """Its message names what the IR cannot hold."""


def _refusal(target: Any, stack_trace: str | None, why: str = "") -> NotLoweredError:
    name = target._schema.name if hasattr(target, "_schema") else target
    if is_seeded(target):
        why = ", which draws random numbers: call eval(), or make them an input"
    return NotLoweredError(
        f"what only ATen can run: {name}{at(place_in(stack_trace).innermost)}{why}"
    )


def _users_line() -> str | None:
    """As a stack trace. The nodes of an exported program have brought their own."""
    frame: Any = sys._getframe()
    while frame.f_code.co_filename.startswith(_LIBRARIES) and frame.f_back is not None:
        if frame.f_code is torch.fx.Interpreter.run_node.__code__:
            return frame.f_locals["n"].stack_trace
        frame = frame.f_back
    return f'File "{frame.f_code.co_filename}", line {frame.f_lineno}'


def identity(tensor: torch.Tensor) -> Any:
    storage = tensor.untyped_storage()._cdata
    return storage, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def has_subclass(types: Sequence[Any]) -> bool:
    """One that runs operators in a way of its own, as a Parameter does not."""
    plain = torch.Tensor.__torch_dispatch__
    return any(not issubclass(t, FakeTensor) and t.__torch_dispatch__ is not plain for t in types)


class _Tracing(TorchDispatchMode):
    """Hands the tracer a fake for each tensor from outside, and the user's line for each call."""

    supports_higher_order_operators = True

    def __init__(self, fake_mode: FakeTensorMode, reals: dict[int, torch.Tensor]) -> None:
        super().__init__()
        self._fake_mode, self._reals = fake_mode, reals
        self._fakes: dict[Any, torch.Tensor] = {}

    def _faked(self, tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, FakeTensor):
            if tensor.fake_mode is not self._fake_mode:
                raise NotLoweredError("a model that uses a tensor from an earlier trace")
            return tensor
        is_known = tensor.dtype in ENUMERATIONS or tensor.dtype in COMPLEX
        if tensor.is_meta or tensor.layout != torch.strided or not is_known:
            raise NotLoweredError(
                f"the {tensor.layout} tensor of {tensor.dtype} on {tensor.device} "
                f"that is used at {place_in(_users_line()).innermost}"
            )
        if tensor.is_conj():
            place = at(place_in(_users_line()))
            raise NotLoweredError(f"the conjugate view that is used{place}: call resolve_conj()")
        if (key := identity(tensor)) not in self._fakes:
            with torch.utils._python_dispatch._disable_current_modes():
                self._fakes[key] = self._fake_mode.from_tensor(tensor.detach(), static_shapes=True)
            self._reals[id(self._fakes[key])] = tensor
        return self._fakes[key]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if has_subclass(types):
            return NotImplemented  # A subclass goes first, and comes back with its parts.
        line = _users_line()
        traceback.set_stack_trace([line] if line else [])
        if isinstance(op, torch._ops.HigherOrderOperator):
            raise _refusal(op, line)
        if op not in (aten.lift_fresh.default, aten.lift_fresh_copy.default):
            args, kwargs = tree_map_only(torch.Tensor, self._faked, (args, kwargs))
        if op is aten._assert_scalar.default:  # On sizes, so it becomes a guard.
            if not args[0]:
                raise RuntimeError(args[1])
            return None
        if op is aten._is_all_true.default:
            assertion(args[0])
            return torch.tensor(True)
        try:
            return op(*args, **kwargs or {})
        except (DataDependentOutputException, DynamicOutputShapeException):
            raise _refusal(op, line, ", whose result or shape the host needs") from None


def _merge_constants(module: GraphModule, reals: dict[int, torch.Tensor]) -> dict[Node, Any]:
    """Leaves one node for each tensor from outside, and returns those."""
    first: dict[int, Node] = {}
    held = {}
    for node in module.graph.find_nodes(op="get_attr"):
        tensor = getattr(module, str(node.target))
        if first.setdefault(id(tensor), node) is node:
            # Any other is a literal of the model's, made for this trace.
            held[node] = reals.get(id(tensor), tensor)
        else:
            node.replace_all_uses_with(first[id(tensor)])
            module.graph.erase_node(node)
    return held


def _prepare(node: Node, is_exempt: Callable[[Node], bool]) -> None:
    """Later nodes use an in-place operator's result, so a view serves for a change of metadata."""
    target: Any = node.target
    if torch.Tag.inplace_view in getattr(target, "tags", ()):
        source: Any = node.args[0]
        if source.op != "call_function":
            raise _refusal(target, node.stack_trace, ", which reshapes an input or a buffer")
        if isinstance(plain := plain_form(target), torch._ops.OpOverload):
            node.target = plain
    if not (target is operator.getitem or is_exempt(node) or is_compilable(node)):
        raise _refusal(target, node.stack_trace)


def trace(
    function: Callable[..., Any], inputs: Sequence[Any], fake_mode: FakeTensorMode, table: Table
) -> GraphModule:
    """The inputs are fakes of that mode. `table` has the decompositions that the back end needs."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),  # It has recurrent layers.
        _compiling_state_context(),  # Libraries then leave out their checks on the host.
        traceback.preserve_node_meta(),
        fake_mode,
    ):
        table = with_assertions(table | view_copies() | WITHOUT_RNG)
        return make_fx(function, table)(*inputs)


def trace_shapes(
    function: Callable[..., list[torch.Tensor]],
    examples: Sequence[torch.Tensor],
    shapes: Sequence[Sequence[Any]],
    environment: Any = None,
    more_decompositions: Table | None = None,
) -> tuple[GraphModule, dict[Node, torch.Tensor]]:
    """For row-major inputs, whose sizes may be symbols of a `ShapeEnv`.

    The dict has each `get_attr`'s tensor.
    """
    fake_mode = FakeTensorMode(shape_env=environment, static_shapes=True)
    reals: dict[int, torch.Tensor] = {}

    def run(*inputs: torch.Tensor) -> list[torch.Tensor]:
        with _Tracing(fake_mode, reals), CheckedOneHot():
            return function(*inputs)

    with torch.inference_mode(False), fake_mode:
        pairs = zip(examples, shapes, strict=True)
        inputs = [torch.empty(shape, dtype=x.dtype, device=x.device) for x, shape in pairs]
    # ATen's own composites would ask for each size as a number.
    with enable_python_dispatcher() if environment else contextlib.nullcontext():
        module = trace(run, inputs, fake_mode, decompositions() | (more_decompositions or {}))
    replace_prims(module.graph)
    return module, _merge_constants(module, reals)


def prepare(graph: Graph, is_exempt: Callable[[Node], bool] = lambda _: False) -> None:
    """Refuses what Lazuli does not lower."""
    for node in graph.nodes:
        if node.op == "call_function":
            _prepare(node, is_exempt)


def trace_for_ir(
    function: Callable[..., list[torch.Tensor]], examples: Sequence[torch.Tensor]
) -> tuple[GraphModule, dict[Node, torch.Tensor]]:
    """Into what Lazuli lowers, for the examples' own shapes."""
    module, held = trace_shapes(function, examples, [x.shape for x in examples])
    prepare(module.graph)
    return module, held
