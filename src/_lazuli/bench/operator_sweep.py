"""Times each operator of PyTorch's OpInfo database that has generated code against eager.

The database's samples are tiny. So each operator's is enlarged, in each common type, and timed
both as it is and with its first operand transposed or channels-last.
"""

import argparse
import contextlib
import functools
import itertools
import math
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

import lazuli
from _lazuli.bench import duel

# The first operand, the other positional ones, and those by keyword.
Arguments = tuple[Any, tuple[Any, ...], dict[str, Any]]
# The new size of a dimension, from a factor, the tensor, the dimension, and the first operand.
Growth = Callable[[int, Tensor, int, Tensor], int]

_DTYPES = ("float32", "bfloat16", "float64", "int64", "bool")
# A sample grows until its largest tensor has this many elements, or eager takes this long.
_ELEMENTS = 500_000
_SECONDS = 2e-3
# Past these the database repeats itself, with other options.
_MOST_SAMPLES = 40
_MOST_TRIED = 3
# An operator's sizes depend on one another. These are tried in turn, until eager accepts one.
_GROWTHS: tuple[Growth, ...] = (
    lambda k, x, dim, first: x.shape[dim] * (k if x.shape[dim] > 1 else 1),
    lambda k, x, dim, first: x.shape[dim] * (k if x is first and dim > 1 else 1),
    lambda k, x, dim, first: x.shape[dim] * (k if dim == 0 and len(x) == len(first) else 1),
)
# Their filters keep their size, while the images grow.
_HAS_FILTER = re.compile(r"nn\.functional\.conv")


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _largest(tree: Any) -> int:
    return max((x.numel() for x in _tensors(tree)), default=0)


def _bound(function: Callable[..., Any], arguments: Arguments) -> Callable[[], Any]:
    return functools.partial(function, arguments[0], *arguments[1], **arguments[2])


@functools.cache
def _noise() -> Tensor:
    return torch.rand(1 << 23, generator=torch.Generator().manual_seed(0))


def _enlarged(arguments: Arguments, growth: Growth, factor: int) -> Arguments:
    """Values stay in the range of the sample's, and so in the operator's domain."""
    first, starts = _tensors(arguments)[0], itertools.count(0, 4099)

    def grown(x: Tensor) -> Tensor:
        shape = [growth(factor, x, dim, first) for dim in range(x.dim())]
        if x.numel() == 0 or shape == list(x.shape):
            return x
        noise = _noise().narrow(0, next(starts), math.prod(shape)).view(shape)
        if x.dtype == torch.bool:
            return noise < 0.5
        low, high = (bound.item() for bound in x.nan_to_num(1, 1, 1).aminmax())
        if x.is_floating_point():
            return (noise * (high - low)).add_(low).to(x.dtype)
        values = (noise * (high - low + 1)).to(x.dtype).add_(low)
        return values if (x == 0).any() else values.masked_fill_(values == 0, high)

    return tree_map_only(Tensor, grown, arguments)


def _grow(function: Callable[..., Any], arguments: Arguments, growth: Growth) -> Arguments | None:
    factor, size = 1, _largest((arguments, _bound(function, arguments)()))
    power = 4.0  # Of the factor, that the size grows with. The first guess is a careful one.
    while True:
        # At most 30 times at once, since time can grow much faster than size.
        wanted = factor * min(1.3 * _ELEMENTS / size, 30) ** (1 / power)
        before, factor = (factor, size), max(factor + 1, round(wanted))
        larger = _enlarged(arguments, growth, factor)
        call = _bound(function, larger)
        size = _largest((larger, call()))
        if size <= before[1]:
            return None
        if size >= _ELEMENTS or all(duel.seconds(call) > _SECONDS for _ in range(2)):
            return larger
        power = math.log(size / before[1]) / math.log(factor / before[0])


def _is_generated(function: Callable[..., Any], arguments: Arguments) -> bool:
    """ATen runs the step, which spares compiling it, but the counters tell the usual routes."""
    backend, lazuli.config.backend = lazuli.config.backend, "aten"
    try:
        call = _bound(function, duel.on_device(arguments))
        lazuli.metrics.reset()
        duel.seconds(call)
    finally:
        lazuli.config.backend = backend
    left_to_aten = lazuli.metrics.fallbacks() or lazuli.metrics.library_calls()
    return not left_to_aten and lazuli.metrics.counter("operators_recorded") > 0


def _realistic_sample(op: Any, dtype: torch.dtype) -> Arguments | None:
    def promise(arguments: Arguments) -> tuple[bool, bool, int]:
        first = _tensors(arguments)[0]
        return (
            2 <= first.dim() <= 4,
            1 not in first.shape,
            sum(map(Tensor.numel, _tensors(arguments))),
        )

    torch.manual_seed(0)
    drawn = itertools.islice(op.sample_inputs("cpu", dtype), _MOST_SAMPLES)
    samples = [
        arguments
        for arguments in ((s.input, s.args, s.kwargs) for s in drawn)
        if _largest(arguments[0]) > 1
        and all(x.layout == torch.strided for x in _tensors(arguments))
    ]
    for arguments in sorted(samples, key=promise, reverse=True)[:_MOST_TRIED]:
        for growth in _GROWTHS[bool(_HAS_FILTER.match(op.name)) :]:
            with contextlib.suppress(Exception):  # Eager refuses these sizes.
                if not _is_generated(op.op, arguments):
                    return None
                if larger := _grow(op.op, arguments, growth):
                    return larger
    return None


def _layouts(arguments: Arguments) -> Iterator[tuple[str, Arguments]]:
    yield "", arguments
    first = arguments[0]
    if isinstance(first, Tensor) and first.dim() >= 2:
        name, dim = ("channels-last", 1) if first.dim() >= 4 else ("transposed", -2)
        yield name, (first.movedim(dim, -1).contiguous().movedim(-1, dim), *arguments[1:])


def sweep(ops: Sequence[Any], dtypes: Sequence[str], rounds: int) -> Iterator[duel.Duel]:
    for op, name in itertools.product(ops, dtypes):
        dtype = getattr(torch, name)
        sample = _realistic_sample(op, dtype) if op.supports_dtype(dtype, "cpu") else None
        for layout, arguments in _layouts(sample) if sample else ():
            eager, device = (_bound(op.op, x) for x in (arguments, duel.on_device(arguments)))
            try:
                eager()
            except RuntimeError:  # It wants another layout.
                continue
            lazuli.metrics.reset()
            duel.seconds(device)
            if lazuli.metrics.counter("kernels_launched") > 0:  # A view launches none.
                shape = "x".join(map(str, _tensors(arguments)[0].shape))
                yield duel.duel(f"{op.full_name} {name} {shape} {layout}", eager, device, rounds)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    duel.add_arguments(parser, least=0.8)
    offered = (*_DTYPES, "float16", "int32", "uint8")
    parser.add_argument("--dtypes", nargs="+", choices=offered, default=_DTYPES)


def main(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    try:
        from torch.testing._internal.common_methods_invocations import op_db
    except ModuleNotFoundError as error:
        parser.error(f"{error}: PyTorch's database needs it, so pip install {error.name}")
    ops = [op for op in op_db if args.filter.search(op.full_name)]
    with warnings.catch_warnings(action="ignore"):
        return duel.run(sweep(ops, args.dtypes, args.repeat), parser, args)
