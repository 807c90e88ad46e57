"""The shapes that a package takes: `dynamic_shapes`, or a program's `Dim`s, as a grid of sizes."""

import dataclasses
import itertools
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.utils._pytree import tree_unflatten
from torch.utils._sympy.numbers import int_oo

from _lazuli.export.source import user_inputs
from _lazuli.packages.calls import Call
from lazuli_runtime import _trees

# Each takes some milliseconds to plan, and some hundred bytes of the file.
MOST_SHAPES = 65_536

Point = tuple[int, ...]  # A value for each size.


class Size(NamedTuple):
    name: str
    min: int
    max: Any  # It may be infinite.


class Axis(NamedTuple):
    """A dimension of an input: `factor` times a size, if it follows one, plus `offset`."""

    size: int
    factor: int
    offset: int

    def at(self, point: Sequence[Any]) -> Any:
        return self.offset if self.size < 0 else point[self.size] * self.factor + self.offset


# For each input, the dimensions that follow a size, each with its factor and its offset.
_Dynamic = list[dict[int, tuple[Size, int, int]]]


@dataclasses.dataclass(frozen=True)
class Grid:
    """Every combination of some sizes. With none, it has one point."""

    sizes: tuple[Size, ...]
    axes: tuple[tuple[Axis, ...], ...]

    def points(self) -> list[Point]:
        return list(itertools.product(*(range(size.min, size.max + 1) for size in self.sizes)))

    def shapes_at(self, point: Sequence[Any]) -> list[list[Any]]:
        return [[axis.at(point) for axis in axes] for axes in self.axes]

    def text_of(self, point: Point) -> str:
        return ", ".join(f"{size.name}={n}" for size, n in zip(self.sizes, point, strict=True))

    def around(self, points: Sequence[Point]) -> "Grid":
        """The least grid that holds them."""
        columns = zip(self.sizes, zip(*points, strict=True), strict=True)
        sizes = tuple(Size(size.name, min(values), max(values)) for size, values in columns)
        return Grid(sizes, self.axes)

    def may_meet(self, other: "Grid") -> bool:
        def extents(grid: Grid) -> list[set[int]]:
            ends = [[size.min for size in grid.sizes], [size.max for size in grid.sizes]]
            axes = itertools.chain(*grid.axes)
            return [set(range(a.at(ends[0]), a.at(ends[1]) + 1, a.factor)) for a in axes]

        return list(map(len, self.axes)) == list(map(len, other.axes)) and all(
            ours & theirs for ours, theirs in zip(extents(self), extents(other), strict=True)
        )

    def point_of(self, call: Call) -> Point:
        found: dict[int, int] = {}
        for (name, tensor), axes in zip(call.inputs, self.axes, strict=True):
            for dim, (extent, axis) in enumerate(zip(tensor.shape, axes, strict=True)):
                if axis.size < 0:
                    continue
                size = self.sizes[axis.size]
                value, rest = divmod(extent - axis.offset, axis.factor)
                if rest or found.setdefault(axis.size, value) != value:
                    fault = f"does not fit the Dim {size.name!r}, or its other dimensions"
                elif not size.min <= value <= size.max:
                    fault = f"is outside the Dim {size.name!r}, from {size.min} to {size.max}"
                else:
                    continue
                raise ValueError(f"an example's {name}.shape[{dim}] is {extent}, which {fault}")
        return tuple(found[i] for i in range(len(self.sizes)))


def _linear(expr: Any, size: Size) -> tuple[Size, int, int]:
    offset, term = sympy.sympify(expr).as_coeff_Add()
    factor, symbol = term.as_coeff_Mul()
    if not symbol.is_Symbol or factor < 1:
        raise ValueError(f"cannot package a dimension of {expr}, which no Dim describes")
    # A derived dimension may start where its root does not yet make it a size.
    return size._replace(min=max(size.min, -(int(offset) // int(factor)))), int(factor), int(offset)


def _described(dim: Any, place: str, extent: int) -> tuple[Size, int, int] | None:
    if isinstance(dim, int) and dim != extent:
        raise ValueError(f"dynamic_shapes has {dim} for {place}, and the example {extent}")
    if dim is None or isinstance(dim, int) or dim == Dim.STATIC:
        return None
    if isinstance(dim, type(Dim.AUTO)):
        return Size(place, dim.min or 0, int_oo if dim.max is None else dim.max), 1, 0
    if not isinstance(dim, Dim):
        raise TypeError(f"dynamic_shapes needs a Dim or None for {place}, not {dim!r}")
    root, derive = getattr(dim, "root", dim), getattr(dim, "fn", lambda x: x)
    return _linear(derive(sympy.Symbol("n")), Size(root.__name__, root.min, root.max))


def _specs_of(spec: Any, value: Any, name: str) -> Iterator[Any]:
    """One for each tensor, in the order of `_trees.tree_of`."""
    items = _trees.items_of(value)
    if isinstance(value, torch.Tensor):
        yield spec
        return
    if items is None and not isinstance(value, tuple | list):
        if spec is not None:
            raise ValueError(f"{name} is no tensor, so it cannot be dynamic: make it one")
        return
    parts = dict(enumerate(value)) if items is None else items
    if isinstance(spec, tuple | list) and len(spec) == len(parts):
        spec = dict(zip(parts, spec, strict=True))
    if spec is not None and not (isinstance(spec, Mapping) and spec.keys() <= parts.keys()):
        raise ValueError(
            f"dynamic_shapes has {spec!r} for {name or 'the arguments'}, whose parts are "
            f"{', '.join(map(repr, parts))}"
        )
    for key, part in parts.items():
        yield from _specs_of((spec or {}).get(key), part, f"{name}.{key}".lstrip("."))


def _from_spec(dynamic_shapes: Any, call: Call) -> _Dynamic:
    if isinstance(dynamic_shapes, ShapesCollection):
        specs = [dynamic_shapes[tensor] for _, tensor in call.inputs]
    else:
        specs = list(_specs_of(dynamic_shapes, call.arguments, ""))
    found: _Dynamic = []
    for (name, tensor), spec in zip(call.inputs, specs, strict=True):
        if isinstance(spec, tuple | list) and len(spec) == tensor.dim():
            spec = dict(enumerate(spec))
        dims = range(-tensor.dim(), tensor.dim())
        if spec is not None and not (isinstance(spec, Mapping) and all(d in dims for d in spec)):
            raise ValueError(
                f"dynamic_shapes has {spec!r} for {name}, which has {tensor.dim()} dimensions"
            )
        described = {
            dim % tensor.dim(): _described(each, f"{name}.shape[{dim}]", tensor.shape[dim])
            for dim, each in (spec or {}).items()
        }
        found.append({dim: each for dim, each in described.items() if each})
    return found


def _from_program(program: ExportedProgram, call: Call) -> _Dynamic:
    sizes: dict[Any, Size] = {}
    found: _Dynamic = []
    # By name, since an example's dicts may have another order than the program's.
    leaves = [x if isinstance(x, torch.Tensor) else None for x in user_inputs(program)]
    fakes = dict(call.with_arguments(*tree_unflatten(leaves, program.call_spec.in_spec)).inputs)
    for name, tensor in call.inputs:
        found.append({})
        if name not in fakes or fakes[name].dim() != tensor.dim():
            continue  # The program will say what is wrong with the example.
        for dim, extent in enumerate(fakes[name].shape):
            if not isinstance(extent, torch.SymInt) or not extent.node.expr.free_symbols:
                continue
            env, symbol = extent.node.shape_env, next(iter(extent.node.expr.free_symbols))
            names = (
                env.source_name_to_debug_name.get(s.name, "")
                for s in env.var_to_sources.get(symbol, ())
            )
            given = next(filter(str.isidentifier, names), None)
            bounds = program.range_constraints.get(symbol) or env.var_to_range[symbol]
            # A bound of 2 that no `Dim` stated is PyTorch's own, and PyTorch does not enforce it.
            least = 1 if given is None and bounds.lower == 2 else max(int(bounds.lower), 0)
            most = bounds.upper if bounds.upper == int_oo else int(bounds.upper)
            size = sizes.setdefault(symbol, Size(given or f"{name}.shape[{dim}]", least, most))
            found[-1][dim] = _linear(extent.node.expr, size)
    return found


def _grid(dynamic: _Dynamic, call: Call) -> Grid:
    sizes: dict[str, Size] = {}
    for size, _, _ in itertools.chain(*(dims.values() for dims in dynamic)):
        known = sizes.setdefault(size.name, size)
        sizes[size.name] = Size(size.name, max(known.min, size.min), min(known.max, size.max))
    if (count := math.prod(size.max - size.min + 1 for size in sizes.values())) > MOST_SHAPES:
        ranges = " by ".join(
            f"{name} from {least} to {most}" for name, least, most in sizes.values()
        )
        raise ValueError(
            f"cannot package {count:,} shapes ({ranges}): the limit is {MOST_SHAPES:,}. Give "
            "dynamic_shapes with a higher min or a lower max, or take only multiples of a step, as "
            "32 * Dim('blocks', max=16) does"
        )

    def axis(extent: int, size: Size | None = None, factor: int = 1, offset: int = 0) -> Axis:
        return Axis(list(sizes).index(size.name), factor, offset) if size else Axis(-1, 1, extent)

    axes = (
        tuple(axis(extent, *dims.get(dim, ())) for dim, extent in enumerate(tensor.shape))
        for (_, tensor), dims in zip(call.inputs, dynamic, strict=True)
    )
    return Grid(tuple(sizes.values()), tuple(axes))


def grids_of(calls: Sequence[Call], model: Any, dynamic_shapes: Any) -> list[Grid]:
    """One for each call."""
    if dynamic_shapes is not None:
        found = [_from_spec(dynamic_shapes, call) for call in calls]
    elif isinstance(model, ExportedProgram):
        found = [_from_program(model, call) for call in calls]
    else:
        found = [[{} for _ in call.inputs] for call in calls]
    sizes = (size for dynamic in found for dims in dynamic for size, _, _ in dims.values())
    if names := ", ".join(dict.fromkeys(size.name for size in sizes if size.max == int_oo)):
        if dynamic_shapes is not None:
            raise ValueError(
                f"cannot package every size of {names}, which has no bound: give its Dim a max"
            )
        logging.getLogger("lazuli").warning(
            "lazuli: the package takes only its examples' shapes, since %s has no bound. Give each "
            "Dim a max, or pass dynamic_shapes, and it takes them all.",
            names,
        )
        found = [[{} for _ in call.inputs] for call in calls]
    return [_grid(dynamic, call) for dynamic, call in zip(found, calls, strict=True)]
