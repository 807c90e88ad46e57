"""A grid of devices, and the specs that name its axes."""

import math
import operator
import re
from collections.abc import Iterable, Sequence
from typing import Any

from _lazuli.settings import Config
from _lazuli.xla import cluster, pjrt
from _lazuli.xla.tiling import Grid

Axis = str | int
Spec = Sequence[Axis | Sequence[Axis] | None] | str | None


def _integers(what: str, values: Any) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, values if isinstance(values, Iterable) else [values]))
    except TypeError:
        raise TypeError(f"a mesh's {what} must be whole numbers, not {values!r}") from None


def _check_names(names: tuple[str, ...], shape: tuple[int, ...]) -> None:
    if len(names) != len(shape):
        raise ValueError(f"a mesh of shape {shape} needs {len(shape)} names, but has {names}")
    for name in names:
        if not isinstance(name, str) or not re.fullmatch(r"\w+", name, re.ASCII):
            raise ValueError(f"the name of an axis has letters, digits and _, unlike {name!r}")
        if names.count(name) > 1:
            raise ValueError(f"the mesh has two axes with the name {name!r}")


def check_size(shape: tuple[int, ...]) -> None:
    count, needed = len(cluster.devices()), math.prod(shape)
    if needed != count:
        on_cpu = f" On the CPU, set CPU_NUM_DEVICES={needed} in one process, before XLA starts."
        raise ValueError(
            f"a mesh of shape {shape} has {needed} devices, but it needs all of XLA's {count}."
            + (on_cpu if pjrt.platform() == "cpu" else "")
        )


class Mesh:
    """All of XLA's devices, in all processes of the job, as a grid with named axes.

    One size may be -1. `devices` gives their order in the grid, by their places in JAX's list.
    """

    def __init__(
        self,
        shape: int | Sequence[int],
        names: str | Sequence[str],
        *,
        devices: Iterable[int] | None = None,
    ) -> None:
        shape = _integers("sizes", shape)
        names = (names,) if isinstance(names, str) else tuple(names)
        _check_names(names, shape)
        if not shape or shape.count(-1) > 1 or any(size < 1 and size != -1 for size in shape):
            raise ValueError(f"a mesh needs positive sizes, of which one may be -1, not {shape}")
        if -1 in shape:
            count, known = len(cluster.devices()), -math.prod(shape)
            if count % known:
                raise ValueError(f"XLA's {count} devices do not make a mesh of shape {shape}")
            shape = tuple(count // known if size == -1 else size for size in shape)
        if Config().backend == "xla":
            check_size(shape)
        everyone = range(math.prod(shape))
        order = _integers("devices", everyone if devices is None else devices)
        if sorted(order) != list(everyone):
            raise ValueError(f"a mesh needs each device of {everyone} once, not {list(order)}")
        self._take(Grid(shape, names, order))

    def _take(self, grid: Grid) -> "Mesh":
        self.shape, self.names, self.devices = grid
        self._text = grid.text
        return self

    @classmethod
    def _of(cls, grid: Grid) -> "Mesh":
        return cls.__new__(cls)._take(grid)

    @property
    def _grid(self) -> Grid:
        return Grid(self.shape, self.names, self.devices)

    def _name_of(self, axis: Any) -> str:
        if type(axis) is int and 0 <= axis < len(self.names):
            return self.names[axis]
        if not isinstance(axis, str) or axis not in self.names:
            raise ValueError(f"the mesh has no axis {axis!r}; its axes are {self.names}")
        return axis

    def _axes_of(self, spec: Spec, rank: int) -> tuple[tuple[str, ...], ...]:
        """The names of the axes that split each of that many dimensions."""
        entries = [] if spec is None else [spec] if isinstance(spec, str) else spec
        if not isinstance(entries, Sequence):
            raise TypeError(f"a spec is a tuple with an entry for each dimension, not {spec!r}")
        if len(entries) > rank:
            raise ValueError(
                f"the spec {spec!r} has {len(entries)} entries, "
                f"but the tensor has {rank} dimensions"
            )
        axes: list[tuple[str, ...]] = []
        used: list[str] = []
        for entry in entries:
            given = () if entry is None else entry if isinstance(entry, (tuple, list)) else (entry,)
            axes.append(tuple([self._name_of(axis) for axis in given]))
            for name in axes[-1]:
                if name in used:
                    raise ValueError(f"the spec {spec!r} uses the axis {name!r} twice")
                used.append(name)
        return tuple(axes + [()] * (rank - len(axes)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mesh) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __repr__(self) -> str:
        in_order = list(self.devices) == sorted(self.devices)
        order = "" if in_order else f", devices={self.devices}"
        return f"Mesh({self.shape}, {self.names}{order})"
