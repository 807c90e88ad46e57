"""The text of one StableHLO function, written an operation at a time."""

import contextlib
import functools
import itertools
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch

# An int, or a SymPy expression in the sizes of the inputs.
Size = Any
Shape = tuple[Size, ...]

_ELEMENTS = {
    torch.bool: "i1",
    torch.uint8: "ui8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.bfloat16: "bf16",
    torch.float16: "f16",
    torch.float32: "f32",
    torch.float64: "f64",
    torch.complex64: "complex<f32>",
    torch.complex128: "complex<f64>",
}


class UnsupportedError(Exception):
    """Its message ends the sentence "cannot export OPERATOR, ..."."""


@dataclass(frozen=True, eq=False)
class Type:
    shape: Shape
    dtype: torch.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def spelling(self) -> str:
        if self.dtype not in _ELEMENTS:
            raise UnsupportedError(f"whose dtype {self.dtype} is not supported")
        sizes = "".join(f"{size}x" if isinstance(size, int) else "?x" for size in self.shape)
        return f"tensor<{sizes}{_ELEMENTS[self.dtype]}>"


@dataclass(frozen=True, eq=False)
class Value(Type):
    name: str


class Function:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.names = (f"%v{i}" for i in itertools.count())
        # Constants and sizes that have been written. Those of a region end with it.
        self.known: ChainMap[Any, Value] = ChainMap()
        self.conditions: dict[Any, None] = {}
        # The node that is being written; the checks on data; the number of the first that failed.
        self.node: Any = None
        self.checks: list[dict[str, str]] = []
        self.failed: Value | None = None


current: ContextVar[Function] = ContextVar("function")


@contextlib.contextmanager
def writing() -> Iterator[Function]:
    token = current.set(Function())
    try:
        yield current.get()
    finally:
        current.reset(token)


def new_values(types: Sequence[Type]) -> list[Value]:
    return [Value(t.shape, t.dtype, next(current.get().names)) for t in types]


def _names(values: Sequence[Value]) -> str:
    return ", ".join(value.name for value in values)


def _types(types: Sequence[Type]) -> str:
    return ", ".join(t.spelling for t in types)


def _declared(values: Sequence[Value]) -> str:
    return ", ".join(f"{value.name}: {value.spelling}" for value in values)


def _attribute(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | str):
        return str(value)
    return f"array<i64: {', '.join(map(str, value))}>" if value else "array<i64>"


def emit(
    op: str,
    operands: Sequence[Value],
    types: Sequence[Type],
    regions: Sequence[str] = (),
    **attributes: Any,
) -> list[Value]:
    """An attribute is a bool, an int, a sequence of ints, or its own text."""
    results = new_values(types)
    line = f"{_names(results)} = " if results else ""
    line += f'"{op if "." in op else "stablehlo." + op}"({_names(operands)})'
    if regions:
        line += f" ({', '.join(regions)})"
    if attributes:
        line += " {" + ", ".join(f"{k} = {_attribute(v)}" for k, v in attributes.items()) + "}"
    current.get().lines.append(f"{line} : ({_types(operands)}) -> ({_types(types)})")
    return results


def region(types: Sequence[Type], body: Callable[..., Sequence[Value]]) -> str:
    function = current.get()
    outer = function.lines, function.known, function.failed
    function.lines, function.known = [], function.known.new_child()
    arguments = new_values(types)
    emit("return", body(*arguments), [])
    lines = "\n".join(function.lines)
    function.lines, function.known, function.failed = outer
    return f"{{\n^bb0({_declared(arguments)}):\n{lines}\n}}"


def module(arguments: Sequence[Value], results: Sequence[Value]) -> str:
    """What has been written, as the function `main`."""
    emit("func.return", results, [])
    head = f"func.func @main({_declared(arguments)}) -> ({_types(results)}) {{"
    return "\n".join(["module {", head, *current.get().lines, "}", "}", ""])


def literal(tensor: torch.Tensor) -> Value:
    kind = Type(tuple(tensor.shape), tensor.dtype)
    flat = tensor.detach().cpu().contiguous().view(-1)
    if tensor.numel() == 0:
        elements = ""
    elif tensor.is_floating_point() or tensor.is_complex():
        elements = f'"0x{flat.view(torch.uint8).numpy().tobytes().hex()}"'
    else:
        elements = str(tensor.tolist()).lower()
    return emit("constant", [], [kind], value=f"dense<{elements}> : {kind.spelling}")[0]


def remembered(key: Any, write: Callable[[], Value]) -> Value:
    known = current.get().known
    if key not in known:
        known[key] = write()
    return known[key]


def constant(number: complex, dtype: torch.dtype) -> Value:
    wide = {float: torch.float64, complex: torch.complex128}.get(type(number))
    make = functools.partial(torch.tensor, number, dtype=wide, device="cpu")
    # As text, -0.0 differs from 0.0 and NaN equals itself.
    return remembered((repr(number), dtype), lambda: literal(make().to(dtype)))
