"""Traces complex arithmetic as operators on the real and the imaginary parts.

The compiler has no complex type. A complex tensor stays one, but only views ever touch it.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from _lazuli.fx.operators import aten, is_view
from _lazuli.tracing.fourier import FOURIER
from _lazuli.tracing.routines import ROUTINE
from _lazuli.tracing.trace import COMPLEX, NotLoweredError, has_subclass

Parts = tuple[Any, Any]


def _is_complex(value: Any) -> bool:
    if isinstance(value, Tensor | torch.dtype):
        return getattr(value, "dtype", value) in COMPLEX
    return isinstance(value, complex)


def _parts(z: Any) -> Parts:
    """A real operand gets an imaginary 0, since eager makes a NaN of an infinity times that."""
    if not isinstance(z, Tensor):
        return (z.real, z.imag) if isinstance(z, complex) else (z, 0.0)
    if not z.is_complex():
        return z, torch.zeros_like(z)
    pairs = torch.view_as_real(z)
    return pairs.select(-1, 0), pairs.select(-1, 1)


def _joined(real: Tensor, imaginary: Tensor) -> Tensor:
    return torch.view_as_complex(torch.stack(torch.broadcast_tensors(real, imaginary), -1))


def _times(a: Parts, b: Parts, product: Any = lambda x, y: x * y) -> Parts:
    return product(a[0], b[0]) - product(a[1], b[1]), product(a[1], b[0]) + product(a[0], b[1])


def _plus(a: Parts, b: Parts, alpha: Any = 1) -> Parts:
    b = b if alpha == 1 else _times(b, _parts(alpha))
    return a[0] + b[0], a[1] + b[1]


def _over(a: Parts, b: Parts) -> Parts:
    """By the ratio of the divisor's parts, so that no square overflows."""
    c, d = (x if isinstance(x, Tensor) else a[0].new_full((), x) for x in b)
    is_flat = c.abs() >= d.abs()
    large, small = torch.where(is_flat, c, d), torch.where(is_flat, d, c)
    ratio = small / large
    scale = (large + small * ratio).reciprocal()

    def part(own: Any, other: Any) -> Tensor:
        total = torch.where(is_flat, own + other * ratio, own * ratio + other)
        return torch.where(large == 0, own / large.abs(), total * scale)

    return part(a[0], a[1]), part(a[1], -a[0])


def _polar(size: Tensor, angle: Tensor) -> Parts:
    return size * angle.cos(), torch.where(angle == 0, angle, size * angle.sin())


def _log(z: Parts) -> Parts:
    return torch.hypot(*z).log(), torch.atan2(z[1], z[0])


def _power(z: Parts, exponent: Parts) -> Parts:
    if any(isinstance(x, Tensor) for x in exponent) or exponent[1] != 0 or exponent[0] == 0:
        return NotImplemented
    if exponent[0] in (1, 2, 3):
        return functools.reduce(_times, [z] * int(exponent[0]))
    return _polar(torch.hypot(*z) ** exponent[0], torch.atan2(z[1], z[0]) * exponent[0])


def _direction(z: Parts) -> Parts:
    size = torch.hypot(*z)
    size = size.masked_fill(size == 0, 1)
    return z[0] / size, z[1] / size


# By name. Each takes the parts of its operands, and gives those of its result, or a real tensor.
_FORMULAS: dict[str, Callable[..., Any]] = {
    "abs": lambda z: torch.hypot(*z),
    "add": _plus,
    "addmm": lambda c, a, b, beta=1, alpha=1: _plus(
        _times(c, _parts(beta)), _times(a, b, torch.mm), alpha
    ),
    "angle": lambda z: torch.atan2(z[1], z[0]),
    "_conj_physical": lambda z: (z[0], -z[1]),
    "div": _over,
    "eq": lambda a, b: (a[0] == b[0]) & (a[1] == b[1]),
    "exp": lambda z: _polar(z[0].exp(), z[1]),
    "isnan": lambda z: z[0].isnan() | z[1].isnan(),
    "log": _log,
    "mul": _times,
    "ne": lambda a, b: (a[0] != b[0]) | (a[1] != b[1]),
    "pow": _power,
    "reciprocal": lambda z: _over((1.0, 0.0), z),
    "rsub": lambda a, b, alpha=1: _plus(b, (-a[0], -a[1]), alpha),
    "sgn": _direction,
    "sqrt": lambda z: _power(z, (0.5, 0)),
    "sub": lambda a, b, alpha=1: _plus(a, (-b[0], -b[1]), alpha),
    **{
        name: functools.partial(_times, product=getattr(torch, name))
        for name in ("mm", "bmm", "mv", "dot")
    },
}
# These treat the two parts alike and apart, in all their operands of the names below.
_SEPARABLE = {
    *("cat", "clone", "constant_pad_nd", "copy", "cumsum", "empty", "empty_like", "empty_strided"),
    *("fill", "flip", "full", "full_like", "gather", "index", "index_add", "index_copy"),
    *("index_put", "index_select", "masked_fill", "mean", "neg", "new_empty"),
    *("new_full", "new_zeros", "reflection_pad1d", "reflection_pad2d", "repeat", "roll"),
    *("scalar_tensor", "select_scatter", "slice_scatter", "stack", "sum", "_to_copy", "tril"),
    *("triu", "where", "zero", "zeros", "zeros_like"),
}
_NUMBERS = {"self", "other", "tensors", "src", "source", "value", "values", "fill_value", "s"}


def _separately(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    names = [parameter.name for parameter in op._schema.arguments]
    given = dict(zip(names, args, strict=False)) | kwargs
    dtype = given.get("dtype")
    if dtype is not None:
        given["dtype"] = dtype.to_real()

    def part(i: int) -> Tensor:
        own = {k: tree_map(lambda z: _parts(z)[i], v) for k, v in given.items() if k in _NUMBERS}
        return op(**given | own)

    if dtype == torch.bool and op is aten._to_copy.default:
        return part(0) | part(1)
    return part(0) if dtype is not None and not dtype.is_complex else _joined(part(0), part(1))


def _computed(op: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    if name in ("complex", "polar"):
        return _joined(*(args if name == "complex" else _polar(*args)))
    if name in ("ones", "ones_like", "new_ones") and _is_complex(kwargs.get("dtype") or args[0]):
        dtype = kwargs.get("dtype") or args[0].dtype
        real = op(
            *tree_map_only(Tensor, lambda z: _parts(z)[0], args),
            **kwargs | {"dtype": dtype.to_real()},
        )
        return _joined(*_parts(real))
    if name == "linalg_vector_norm" and kwargs.get("dtype") is None:
        return op(torch.hypot(*_parts(args[0])), *args[1:], **kwargs)
    if name in _SEPARABLE and kwargs.get("alpha", 1) == 1:
        return _separately(op, args, kwargs)
    if name not in _FORMULAS or kwargs.keys() - {"alpha", "beta"}:
        return NotImplemented
    operands = 2 if name in ("add", "sub", "rsub") else len(args)  # The next is `alpha`.
    result = _FORMULAS[name](*map(_parts, args[:operands]), *args[operands:], **kwargs)
    return _joined(*result) if isinstance(result, tuple) else result


class InRealParts(TorchDispatchMode):
    """What it has no formula for goes on as it is, and is refused by name."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        # A conjugate is a view in eager and a copy here, so neither it nor its base may be written.
        self._conjugated: list[Any] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if has_subclass(types):
            return NotImplemented
        if op in FOURIER:
            return FOURIER[op](*args, **kwargs)
        if not isinstance(op, torch._ops.OpOverload):
            return op(*args, **kwargs)
        name = op.overloadpacket.__name__
        if op._schema.is_mutable and isinstance(args[0], Tensor):
            self._check_write(args[0])
        if name not in ("complex", "polar") and not any(
            map(_is_complex, tree_leaves((args, kwargs)))
        ):
            return op(*args, **kwargs)
        if op is aten._conj.default:
            result = _computed(op, "_conj_physical", args, {})
            self._conjugated += [args[0].untyped_storage(), result.untyped_storage()]
            return result
        if op is ROUTINE:
            pairs = tree_map_only(
                Tensor, lambda z: torch.view_as_real(z) if z.is_complex() else z, args
            )
            return op(*pairs)
        if op is aten.lift_fresh.default:  # A literal.
            with _disable_current_modes():
                pairs = torch.view_as_real(args[0]).clone()
            return torch.view_as_complex(op(pairs))
        result = NotImplemented
        if name.endswith("_") and hasattr(aten, name[:-1]) and not is_view(op):
            plain = getattr(getattr(aten, name[:-1]), op._overloadname, None)
            result = _computed(plain, name[:-1], args, kwargs) if plain else result
            if result is not NotImplemented:
                if args[0].is_complex():
                    torch.view_as_real(args[0]).copy_(torch.view_as_real(result))
                else:
                    args[0].copy_(_parts(result)[0])
                return args[0]
        elif not op._schema.is_mutable:
            result = _computed(op, name, args, kwargs)
        return op(*args, **kwargs) if result is NotImplemented else result

    def _check_write(self, tensor: Tensor) -> None:
        if any(tensor.untyped_storage() is storage for storage in self._conjugated):
            raise NotLoweredError("a write to a tensor that has been conjugated: clone it first")
