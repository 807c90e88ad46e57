"""Describes a run of compilable nodes to the C++ side, as a template of a trace."""

import itertools
import operator
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx import Node

from _lazuli import _C
from _lazuli._C import Kind
from _lazuli.fx.operators import ENUMERATIONS, is_view, value_of
from _lazuli.fx.symbols import Symbols, expression
from _lazuli.observe.places import place_in

_LIST_KINDS = {"BoolType": Kind.BOOLS, "FloatType": Kind.FLOATS}


@dataclass(frozen=True)
class _Storage:
    slot: int
    # Slots start at the tensor that made or brought them. This is its offset, in bytes.
    start: Any


def _number_type(value: Any) -> torch.dtype:
    if isinstance(value, bool | torch.SymBool):
        return torch.bool
    return torch.float64 if isinstance(value, float | torch.SymFloat) else torch.int64


def _without_optional(kind: Any) -> Any:
    return kind.getElementType() if kind.kind() == "OptionalType" else kind


def _start(tensor: torch.Tensor) -> Any:
    return tensor.storage_offset() * tensor.element_size()


class Segment:
    """`inputs` are the tensors that the nodes take from outside."""

    def __init__(self, nodes: Sequence[Node], *, training: bool) -> None:
        inside = set(nodes)
        self.inputs = list(
            {
                source: None
                for node in nodes
                for source in node.all_input_nodes
                if source not in inside and isinstance(value_of(source), torch.Tensor)
            }
        )
        self._template = _C.Template()
        self._terms: dict[tuple[type, Any], int] = {}
        self._storages: dict[Node, Any] = {
            node: _Storage(self._template.add_slot(True, training), _start(value_of(node)))
            for node in self.inputs
        }
        for node in nodes:
            self._storages[node] = self._add(node)

    def function(
        self, outputs: Sequence[Node], weights: set[Node], freeze: bool, symbols: Symbols
    ) -> tuple[Callable[[list[Any]], list[torch.Tensor]], list[Node]]:
        """The compiled function, and the numbers that it takes after its input tensors."""
        input_views = [_C.Input(self._view(node), node in weights, freeze) for node in self.inputs]
        output_views = [
            _C.Output(self._view(node), value_of(node).device.type != "cpu") for node in outputs
        ]
        table = self._table()
        open_terms = [i for i, term in enumerate(table) if isinstance(term, sympy.Basic)]
        numbers, evaluate_open = symbols.evaluator([table[i] for i in open_terms])
        kinds = [kind for kind, _ in self._terms]
        tensors = len(self.inputs)

        def evaluate(arguments: list[Any]) -> list[Any]:
            values = table.copy()
            for i, value in zip(open_terms, evaluate_open(*arguments[tensors:]), strict=True):
                values[i] = float(value) if kinds[i] is torch.SymFloat else int(value)
            return values

        positions = range(tensors + len(numbers))
        function = _C.Function(
            self._template,
            input_views,
            output_views,
            positions[:tensors],
            positions[tensors:],
            evaluate,
        )
        return function.call, numbers

    def described(
        self, *ports: Sequence[Node]
    ) -> tuple[_C.Template, list[list[_C.View]], list[tuple[type, Any]]]:
        """The template, the views of inputs and outputs, and each term with its type."""
        for node in itertools.chain(*ports):
            if node not in self._storages:
                slot = self._template.add_slot(True, False)
                self._storages[node] = _Storage(slot, _start(value_of(node)))
        views = [list(map(self._view, nodes)) for nodes in ports]
        kinds = [kind for kind, _ in self._terms]
        return self._template, views, list(zip(kinds, self._table(), strict=True))

    def bound(self, *ports: Sequence[Node]) -> tuple[_C.Template, list[list[_C.View]], list[int]]:
        """For known sizes: the same, with the terms' values."""
        _, views, _ = self.described(*ports)
        words = [
            struct.unpack("q", struct.pack("d", term))[0] if isinstance(term, float) else int(term)
            for term in self._table()
        ]
        return self._template, views, words

    def _table(self) -> list[Any]:
        return [float.fromhex(term) if kind is float else term for kind, term in self._terms]

    def _term(self, value: Any) -> int:
        expr = expression(value)
        # As text, -0.0 differs from 0.0 and NaN equals itself.
        key = (float, expr.hex()) if isinstance(expr, float) else (type(value), expr)
        return self._terms.setdefault(key, len(self._terms))

    def _view_of(self, tensor: torch.Tensor, storage: _Storage) -> _C.View:
        tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        offset = tensor.storage_offset() - storage.start // tensor.element_size()
        return _C.View(
            storage.slot,
            tensor.dtype,
            [self._term(size) for size in tensor.size()],
            [self._term(stride) for stride in tensor.stride()],
            self._term(offset),
        )

    def _view(self, node: Node) -> _C.View:
        return self._view_of(value_of(node), self._storages[node])

    def _add(self, node: Node) -> Any:
        """Returns the storage of the node's tensor, or a list of them."""
        source: Any = node.args[0] if node.args else None
        if node.target is operator.getitem:
            storages, position = self._storages[source], value_of(node.args[1])
            return storages[position] if isinstance(storages, list) else storages
        if is_view(node.target):
            return self._storages[source]

        schema = node.target._schema  # type: ignore[union-attr]
        self._template.begin(schema.name, schema.overload_name, *place_in(node.stack_trace))
        written = {}
        for position, parameter in enumerate(schema.arguments):
            given = position < len(node.args)
            argument = (
                node.args[position]
                if given
                else node.kwargs.get(parameter.name, parameter.default_value)
            )
            self._add_argument(argument, _without_optional(parameter.type))
            if parameter.alias_info is not None and isinstance(argument, Node):
                written[frozenset(parameter.alias_info.before_set)] = self._storages[argument]

        several = len(schema.returns) != 1
        values = (value_of(node) or ()) if several else [value_of(node)]
        storages = [
            written[frozenset(result.alias_info.before_set)]
            if result.alias_info is not None
            else self._add_result(value)
            for result, value in zip(schema.returns, values, strict=True)
        ]
        return storages if several else storages[0]

    def _add_result(self, tensor: torch.Tensor | None) -> _Storage | None:
        if tensor is None:
            self._template.result(_C.View())
            return None
        storage = _Storage(self._template.add_slot(False, False), _start(tensor))
        self._template.result(self._view_of(tensor, storage))
        return storage

    def _add_argument(self, argument: Any, kind: Any) -> None:
        template = self._template
        value = value_of(argument)
        if value is None:
            template.plain(Kind.NONE)
        elif isinstance(value, torch.Tensor):
            template.tensor(self._view(argument))
        elif isinstance(value, str):
            template.text(value)
        elif isinstance(value, torch.device):
            template.plain(Kind.DEVICE)
        elif kind.kind() == "ListType":
            self._add_list(value if isinstance(value, list | tuple) else [argument], kind)
        elif kind.kind() == "FloatType":
            template.number(Kind.NUMBER, torch.float64, self._term(torch.sym_float(value)))
        elif kind.kind() in ("NumberType", "TensorType"):
            passed_as = Kind.NUMBER if kind.kind() == "NumberType" else Kind.WRAPPED
            template.number(passed_as, _number_type(value), self._term(value))
        else:
            number = (
                value
                if isinstance(value, int | torch.SymInt | torch.SymBool)
                else ENUMERATIONS[value]
            )
            template.integers(
                Kind.BOOL if kind.kind() == "BoolType" else Kind.INT, [self._term(number)]
            )

    def _add_list(self, items: Sequence[Any], kind: Any) -> None:
        element = kind.getElementType()
        if _without_optional(element).kind() == "TensorType":
            optional = element.kind() == "OptionalType"
            self._template.list(Kind.OPTIONAL_TENSORS if optional else Kind.TENSORS, len(items))
            for item in items:
                self._add_argument(item, _without_optional(element))
            return
        list_kind = _LIST_KINDS.get(element.kind(), Kind.INTS)
        values = [value_of(item) for item in items]
        if list_kind == Kind.FLOATS:
            values = [torch.sym_float(value) for value in values]
        self._template.integers(list_kind, [self._term(value) for value in values])
