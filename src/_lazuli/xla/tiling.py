"""Which device holds which part of an array. Devices go by their places in JAX's list."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

# A sharding as the extension has it: the mesh, and each dimension's size, parts and axes. The texts
# are in Shardy's notation, and the mesh's is empty for an array that is whole.
Text = tuple[str, tuple[tuple[int, int, str], ...]]


class Grid(NamedTuple):
    shape: tuple[int, ...]
    names: tuple[str, ...]
    devices: tuple[int, ...]  # In row-major order.

    @classmethod
    def parse(cls, text: str) -> "Grid":
        axes, _, order = text.partition(", device_ids=")
        found = re.findall(r'"(\w+)"=(\d+)', axes)
        shape = tuple(int(size) for _, size in found)
        devices = map(int, re.findall(r"\d+", order)) if order else range(math.prod(shape))
        return cls(shape, tuple(name for name, _ in found), tuple(devices))

    @property
    def text(self) -> str:
        axes = ", ".join(f'"{n}"={size}' for n, size in zip(self.names, self.shape, strict=True))
        in_order = list(self.devices) == sorted(self.devices)
        return f"[{axes}]" if in_order else f"[{axes}], device_ids={list(self.devices)}"


class Tiling(NamedTuple):
    grid: Grid
    shape: tuple[int, ...]
    axes: tuple[tuple[str, ...], ...]  # Of each dimension, the outermost first.

    @classmethod
    def parse(cls, text: Text, devices: int = 1) -> "Tiling":
        """An array that is whole is on that many devices."""
        mesh, dims = text
        grid = Grid.parse(mesh) if mesh else Grid((devices,), ("all",), tuple(range(devices)))
        axes = tuple(tuple(re.findall(r"\w+", dim[2])) for dim in dims)
        return cls(grid, tuple(dim[0] for dim in dims), axes)

    @property
    def text(self) -> Text:
        axes = [", ".join([f'"{name}"' for name in names]) for names in self.axes]
        return self.grid.text, tuple(zip(self.shape, self.parts, axes, strict=True))

    @property
    def parts(self) -> tuple[int, ...]:
        sizes = dict(zip(self.grid.names, self.grid.shape, strict=True))
        return tuple(math.prod(sizes[name] for name in names) for names in self.axes)

    @property
    def shard_shape(self) -> tuple[int, ...]:
        """The last shards of an uneven dimension are padded to it."""
        return tuple(-(-size // parts) for size, parts in zip(self.shape, self.parts, strict=True))

    @property
    def padded_shape(self) -> tuple[int, ...]:
        return tuple(size * parts for size, parts in zip(self.shard_shape, self.parts, strict=True))

    def tiles(self) -> np.ndarray:
        """The devices by their shards. Those along one more, last dimension hold the same."""
        used = [self.grid.names.index(name) for name in itertools.chain(*self.axes)]
        unused = [axis for axis in range(len(self.grid.names)) if axis not in used]
        devices = np.reshape(self.grid.devices, self.grid.shape)
        return devices.transpose(used + unused).reshape(*self.parts, -1)

    def positions(self) -> dict[int, tuple[int, ...]]:
        """Each device's shard, counted along each dimension."""
        return _positions(self.tiles())

    def elements(self, position: Sequence[int]) -> tuple[slice, ...]:
        """Those of a shard, which may be none."""
        return tuple(
            slice(min(at * step, size), min((at + 1) * step, size))
            for at, step, size in zip(position, self.shard_shape, self.shape, strict=True)
        )


def _positions(tiles: np.ndarray) -> dict[int, tuple[int, ...]]:
    return dict(sorted((int(device), at[:-1]) for at, device in np.ndenumerate(tiles)))


def _prime_grids(devices: tuple[int, ...]) -> Iterator[Grid]:
    primes, rest = [], len(devices)
    while rest > 1:
        primes.append(next(factor for factor in itertools.count(2) if rest % factor == 0))
        rest //= primes[-1]
    for shape in itertools.permutations(primes):
        yield Grid(shape, tuple(f"part{axis}" for axis in range(len(shape))), devices)


def recognize(tiles: np.ndarray, shape: tuple[int, ...], grids: Sequence[Grid]) -> Tiling:
    """The tiling that has these tiles. XLA may use a part of an axis, which takes a finer grid."""
    positions = _positions(tiles)
    for grid in itertools.chain(grids, _prime_grids(grids[0].devices)):
        # One step along an axis moves on by some shards in the dimension that it splits.
        steps = {
            name: positions[grid.devices[math.prod(grid.shape[axis + 1 :])]]
            for axis, name in enumerate(grid.names)
            if grid.shape[axis] > 1
        }
        ranked = sorted(steps, key=lambda name: -sum(steps[name]))
        if any(np.count_nonzero(step) > 1 for step in steps.values()):
            continue
        axes = tuple(tuple(n for n in ranked if steps[n][dim]) for dim in range(len(shape)))
        if (tiling := Tiling(grid, shape, axes)).positions() == positions:
            return tiling
    raise RuntimeError(f"XLA has chosen tiles that lie on no mesh: {tiles.tolist()}")
