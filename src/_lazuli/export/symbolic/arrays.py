"""StableHLO's operations on arrays, with NumPy's broadcasting and sizes that may be symbolic."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from _lazuli.export.symbolic import function
from _lazuli.export.symbolic.function import Shape, Size, Type, Value
from _lazuli.export.symbolic.scalars import check, floor_div, plain, scalar, vector

# Otherwise a GPU or a TPU multiplies fp32 with fewer bits.
PRECISION = "[#stablehlo<precision HIGHEST>, #stablehlo<precision HIGHEST>]"


def _operator(name: str, reflected: bool = False) -> Callable[["Array", Any], "Array"]:
    return lambda a, b: elementwise(name, b, a) if reflected else elementwise(name, a, b)


def _comparison(direction: str) -> Callable[["Array", Any], "Array"]:
    attribute = f"#stablehlo<comparison_direction {direction}>"
    return lambda a, b: elementwise(
        "compare", a, b, dtype=torch.bool, comparison_direction=attribute
    )


@dataclass(frozen=True, eq=False)
class Array(Value):
    """Arrays that meet in an operator have one dtype, which a number takes too."""

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("multiply")
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lt__, __le__ = _comparison("LT"), _comparison("LE")
    __gt__, __ge__ = _comparison("GT"), _comparison("GE")
    eq, ne = _comparison("EQ"), _comparison("NE")

    def __invert__(self) -> "Array":
        return elementwise("not", self)

    def to(self, dtype: torch.dtype) -> "Array":
        if dtype == self.dtype:
            return self
        if dtype == torch.bool:
            return self.ne(0)
        return op("convert", [self], self.shape, dtype)


def as_array(value: Value) -> Array:
    return Array(value.shape, value.dtype, value.name)


def array(value: Any, dtype: torch.dtype) -> Array:
    """From an array, a number or an expression."""
    return value.to(dtype) if isinstance(value, Array) else as_array(scalar(value, dtype))


def op(
    name: str,
    operands: Sequence[Value],
    shape: Iterable[Size],
    dtype: torch.dtype | None = None,
    regions: Sequence[str] = (),
    **attributes: Any,
) -> Array:
    result = Type(tuple(map(plain, shape)), dtype or operands[0].dtype)
    return as_array(function.emit(name, operands, [result], regions, **attributes)[0])


def region(types: Sequence[Type], body: Callable[..., Sequence[Array]]) -> str:
    return function.region(types, lambda *values: body(*map(as_array, values)))


def is_fixed(*sizes: Size) -> bool:
    return all(isinstance(plain(size), int) for size in sizes)


def replaced(items: Sequence[Any], position: int, *new: Any) -> tuple[Any, ...]:
    return (*items[:position], *new, *items[position + 1 :])


def others(rank: int, dims: Sequence[int]) -> list[int]:
    return [dim for dim in range(rank) if dim not in dims]


def opmath(dtype: torch.dtype) -> torch.dtype:
    """Eager computes on 16-bit floats in fp32."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def common_shape(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes), strict=True)
    return tuple(next((size for size in column if size != 1), 1) for column in columns)


def broadcast(x: Array, shape: Sequence[Size], dims: Sequence[int] | None = None) -> Array:
    """`dims` says where the array's own dimensions go. By default they are the last."""
    if x.shape == tuple(shape):
        return x
    dims = list(range(len(shape) - x.rank, len(shape)) if dims is None else dims)
    if is_fixed(*shape, *x.shape):
        return op("broadcast_in_dim", [x], shape, broadcast_dimensions=dims)
    return op("dynamic_broadcast_in_dim", [x, vector(shape)], shape, broadcast_dimensions=dims)


def full(shape: Sequence[Size], value: Any, dtype: torch.dtype) -> Array:
    return broadcast(array(value, dtype), shape)


def iota(shape: Sequence[Size], dim: int = 0) -> Array:
    if is_fixed(*shape):
        return op("iota", [], shape, torch.int64, iota_dimension=dim)
    return op("dynamic_iota", [vector(shape)], shape, torch.int64, iota_dimension=dim)


def _alike(operands: Sequence[Any]) -> list[Array]:
    like = next(operand.dtype for operand in operands if isinstance(operand, Array))
    return [x if isinstance(x, Array) else array(x, like) for x in operands]


def _broadcast_all(arrays: Sequence[Array]) -> list[Array]:
    shape = common_shape(*(x.shape for x in arrays))
    return [broadcast(x, shape) for x in arrays]


def elementwise(
    name: str, *operands: Any, dtype: torch.dtype | None = None, **attributes: Any
) -> Array:
    arrays = _broadcast_all(_alike(operands))
    return op(name, arrays, arrays[0].shape, dtype, **attributes)


def where(condition: Array, a: Any, b: Any) -> Array:
    arrays = _broadcast_all([condition, *_alike([a, b])])
    return op("select", arrays, arrays[1].shape, arrays[1].dtype)


def clamp(x: Array, low: Any, high: Any) -> Array:
    return elementwise("minimum", elementwise("maximum", x, low), high)


def reshape(x: Array, shape: Sequence[Size]) -> Array:
    if x.shape == tuple(shape):
        return x
    if is_fixed(*shape):
        return op("reshape", [x], shape)
    return op("dynamic_reshape", [x, vector(shape)], shape)


def flatten(x: Array) -> Array:
    return reshape(x, [math.prod(x.shape)])


def permute(x: Array, order: Sequence[int]) -> Array:
    if list(order) == sorted(order):
        return x
    return op("transpose", [x], [x.shape[dim] for dim in order], permutation=list(order))


def move(x: Array, sources: Sequence[int], start: int) -> Array:
    """Puts these dimensions side by side, from the position `start`."""
    rest = others(x.rank, sources)
    return permute(x, [*rest[:start], *sources, *rest[start:]])


def narrow(x: Array, dim: int, start: Size, end: Size, step: Size = 1) -> Array:
    if (start, end, step) == (0, x.shape[dim], 1):
        return x
    shape = replaced(x.shape, dim, floor_div(end - start + step - 1, step))
    starts, ends = replaced([0] * x.rank, dim, start), replaced(x.shape, dim, end)
    steps = replaced([1] * x.rank, dim, step)
    if is_fixed(*x.shape, start, end, step):
        return op("slice", [x], shape, start_indices=starts, limit_indices=ends, strides=steps)
    return op("real_dynamic_slice", [x, *map(vector, (starts, ends, steps))], shape)


def pad(
    x: Array, value: Any, lows: Sequence[Size], highs: Sequence[Size], gaps: Sequence[int] = ()
) -> Array:
    """Around the last dimensions. `gaps` go between their elements."""
    lows, highs, gaps = ([0] * (x.rank - len(p)) + list(p) for p in (lows, highs, gaps))
    if all(size == 0 for size in (*lows, *highs, *gaps)):
        return x
    shape = [
        low + size + (size - 1) * gap + high
        for size, low, high, gap in zip(x.shape, lows, highs, gaps, strict=True)
    ]
    operands = [x, array(value, x.dtype)]
    if not is_fixed(*lows, *highs):
        return op("dynamic_pad", [*operands, *map(vector, (lows, highs, gaps))], shape)
    return op(
        "pad",
        operands,
        shape,
        edge_padding_low=lows,
        edge_padding_high=highs,
        interior_padding=gaps,
    )


def concatenate(arrays: Sequence[Array], dim: int) -> Array:
    shape = replaced(arrays[0].shape, dim, sum(x.shape[dim] for x in arrays))
    return op("concatenate", arrays, shape, dimension=dim)


def reverse(x: Array, dims: Sequence[int]) -> Array:
    return op("reverse", [x], x.shape, dimensions=list(dims))


def identity(name: str, dtype: torch.dtype) -> Any:
    """The number that the operation `name` ignores."""
    if name in ("add", "multiply"):
        return int(name == "multiply")
    if dtype == torch.bool:
        return name == "minimum"
    if dtype.is_floating_point:
        return math.inf if name == "minimum" else -math.inf
    return torch.iinfo(dtype).max if name == "minimum" else torch.iinfo(dtype).min


def combiner(name: str, dtype: torch.dtype) -> str:
    """The region of a reduction. `replace` keeps the later operand."""
    return region(
        [Type((), dtype)] * 2, lambda a, b: [b if name == "replace" else elementwise(name, a, b)]
    )


def reduce(name: str, x: Array, dims: Sequence[int], keep: bool = False) -> Array:
    if not dims:
        return x
    operands = [x, array(identity(name, x.dtype), x.dtype)]
    shape = [x.shape[dim] for dim in others(x.rank, dims)]
    result = op("reduce", operands, shape, None, [combiner(name, x.dtype)], dimensions=sorted(dims))
    kept = [1 if dim in dims else size for dim, size in enumerate(x.shape)]
    return reshape(result, kept) if keep else result


def check_all(holds: Array, cause: str | None = None) -> None:
    if 0 not in holds.shape:
        check(reduce("minimum", holds, range(holds.rank)), cause)


def matmul(a: Array, b: Array) -> Array:
    """With the same batch dimensions. The sums of 16-bit floats are fp32."""
    batch = list(range(a.rank - 2))
    numbers = (
        f"#stablehlo.dot<lhs_batching_dimensions = {batch}, rhs_batching_dimensions = {batch}, "
        f"lhs_contracting_dimensions = [{a.rank - 1}], rhs_contracting_dimensions = [{a.rank - 2}]>"
    )
    attributes: Any = {"dot_dimension_numbers": numbers, "precision_config": PRECISION}
    return op("dot_general", [a, b], (*a.shape[:-1], b.shape[-1]), opmath(a.dtype), **attributes)


def _places(x: Array, indices: dict[int, Array]) -> Array:
    """The indices, clamped, side by side along a new last dimension."""
    inside = [clamp(i.to(torch.int64), 0, x.shape[dim] - 1) for dim, i in indices.items()]
    columns = [reshape(index, (*index.shape, 1)) for index in _broadcast_all(inside)]
    return concatenate(columns, columns[0].rank - 1)


def _gathered_shape(x: Array, places: Array, dims: list[int]) -> list[Any]:
    return [*places.shape[:-1], *(x.shape[dim] for dim in others(x.rank, dims))]


def gather(x: Array, indices: dict[int, Array]) -> Array:
    """The result has the indices' dimensions, and then those of `x` that have no index."""
    places, dims = _places(x, indices), list(indices)
    shape = _gathered_shape(x, places, dims)
    numbers = (
        f"#stablehlo.gather<offset_dims = {list(range(places.rank - 1, len(shape)))}, "
        f"collapsed_slice_dims = {sorted(dims)}, start_index_map = {dims}, "
        f"index_vector_dim = {places.rank - 1}>"
    )
    sizes = [1 if dim in dims else size for dim, size in enumerate(x.shape)]
    if is_fixed(*sizes):
        return op("gather", [x, places], shape, dimension_numbers=numbers, slice_sizes=sizes)
    return op("dynamic_gather", [x, places, vector(sizes)], shape, dimension_numbers=numbers)


def take(x: Array, dim: int, index: Array) -> Array:
    """The index's dimensions take the place of `dim`."""
    return move(gather(x, {dim: index}), range(index.rank), dim)


def scatter(name: str, x: Array, indices: dict[int, Array], updates: Array) -> Array:
    """`updates` is broadcast to the shape that `gather` would give."""
    places, dims = _places(x, indices), list(indices)
    shape = _gathered_shape(x, places, dims)
    numbers = (
        f"#stablehlo.scatter<update_window_dims = {list(range(places.rank - 1, len(shape)))}, "
        f"inserted_window_dims = {sorted(dims)}, scatter_dims_to_operand_dims = {dims}, "
        f"index_vector_dim = {places.rank - 1}>"
    )
    operands = [x, places, broadcast(updates.to(x.dtype), shape)]
    regions = [combiner(name, x.dtype)]
    return op("scatter", operands, x.shape, None, regions, scatter_dimension_numbers=numbers)


def loop(
    goes_on: Callable[..., Array], body: Callable[..., Sequence[Array]], start: Sequence[Array]
) -> list[Array]:
    regions = [region(start, lambda *state: [goes_on(*state)]), region(start, body)]
    return list(map(as_array, function.emit("while", start, start, regions)))
