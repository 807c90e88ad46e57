"""What `lazuli.sharding` returns."""

import dataclasses

from _lazuli.sharding.mesh import Mesh
from _lazuli.xla.tiling import Tiling


@dataclasses.dataclass(frozen=True)
class Sharding:
    """`spec` has None, the name of an axis, or a tuple of names for each dimension of `shape`."""

    mesh: Mesh
    spec: tuple[str | tuple[str, ...] | None, ...]
    shape: tuple[int, ...]

    @classmethod
    def _of(cls, tiling: Tiling) -> "Sharding":
        spec = tuple(names[0] if len(names) == 1 else names or None for names in tiling.axes)
        return cls(Mesh._of(tiling.grid), spec, tiling.shape)

    @property
    def _tiling(self) -> Tiling:
        return Tiling(self.mesh._grid, self.shape, self.mesh._axes_of(self.spec, len(self.shape)))

    @property
    def shard_shape(self) -> tuple[int, ...]:
        """What each device holds, with the padding of an uneven dimension."""
        return self._tiling.shard_shape

    def indices(self) -> dict[int, tuple[slice, ...]]:
        """The elements that each device holds."""
        tiling = self._tiling
        return {device: tiling.elements(at) for device, at in tiling.positions().items()}

    def draw(self) -> str:
        """A table with a cell for each shard, which names its elements and its devices."""
        tiling = self._tiling
        holders: dict[tuple[int, ...], list[str]] = {}
        for device, at in tiling.positions().items():
            holders.setdefault(at, []).append(str(device))
        cells = [
            (
                "[" + ", ".join(f"{part.start}:{part.stop}" for part in tiling.elements(at)) + "]",
                f"device{'s' * (len(devices) > 1)} {', '.join(devices)}",
            )
            for at, devices in sorted(holders.items())
        ]
        columns = tiling.parts[-1] if tiling.parts else 1
        width = max(len(line) for cell in cells for line in cell)
        lines = [rule := "+" + f"{'-' * (width + 2)}+" * columns]
        for first in range(0, len(cells), columns):
            for texts in zip(*cells[first : first + columns], strict=True):
                lines.append("|" + "".join(f" {text:^{width}} |" for text in texts))
            lines.append(rule)
        return "\n".join(lines)
