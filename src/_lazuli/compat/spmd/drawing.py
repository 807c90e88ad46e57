"""`torch_xla.distributed.spmd.debugging`, which draws with the package rich."""

import math
import re
from typing import Any

import numpy as np
import torch

from _lazuli.compat.runtime import device_type, global_runtime_device_count
from _lazuli.compat.spmd.notation import sharding_spec as construct_v1_sharding_str

__all__ = ["construct_v1_sharding_str", "visualize_sharding", "visualize_tensor_sharding"]

_TILED = re.compile(r"\{devices=\[(\d+(?:,\d+)*)\](\d+(?:,\d+)*)( last_tile_dim_replicate)?\}")


def _cells(sharding: str) -> Any:
    """The devices by the first two dimensions. One that is alone in its cell is not in a list."""
    if sharding in ("", "{replicated}"):
        return [[list(range(global_runtime_device_count()))]]
    found = _TILED.fullmatch(sharding)
    sizes, devices = (list(map(int, found[n].split(","))) if found else [] for n in (1, 2))
    if not found or math.prod(sizes) != len(devices):
        raise ValueError(f"expected a sharding such as '{{devices=[2,1]0,1}}', not {sharding!r}")
    rows, columns, *_ = *sizes[: -1 if found[3] else None], 1, 1
    cells = np.reshape(devices, (rows, columns, -1))
    return (cells[..., 0] if cells.shape[-1] == 1 else cells).tolist()


def visualize_sharding(
    sharding: str,
    use_color: bool = True,
    scale: float = 1,
    min_width: int = 9,
    max_width: int = 80,
) -> Any:
    """Prints the table, and returns it."""
    from rich import align, box, console, padding, table

    screen = console.Console(width=max_width)
    ruled = not use_color or screen.color_system is None
    lines: dict[str, Any] = {"box": box.SQUARE if ruled else None, "show_lines": ruled}
    drawn = table.Table(show_header=False, padding=0, pad_edge=False, highlight=ruled, **lines)
    for row in _cells(sharding):
        labels = [align.Align.center(f"{device_type()} {cell}", vertical="middle") for cell in row]
        drawn.add_row(*[padding.Padding(label, 1) for label in labels])
    screen.print(drawn)
    return drawn


def visualize_tensor_sharding(t: torch.Tensor, **options: Any) -> Any:
    return visualize_sharding(construct_v1_sharding_str(t), **options)
