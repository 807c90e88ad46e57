"""A tensor's sharding in XLA's notation. Asking for it ends no step."""

import enum

import torch

import lazuli
from _lazuli import _C
from _lazuli.sharding.tensors import is_ours
from _lazuli.xla.tiling import Tiling

__all__ = ["ShardingType"]

# The axis of the mesh on which `clear_sharding` leaves a tensor whole.
CLEARED = "_cleared"


class ShardingType(enum.IntEnum):
    REPLICATED = 0
    MAXIMAL = 1
    TUPLE = 2
    TILED = 3
    MANUAL = 4
    PARTIAL = 5
    UNKNOWN = 6


def tiling_of(tensor: torch.Tensor) -> Tiling | None:
    """None without a mark, and while XLA has yet to choose."""
    if not is_ours(tensor):
        return None
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor)[..., 0]
    found = _C.shardings_of(tensor)[0] and lazuli.sharding(tensor)
    if not found or (found.mesh.names == (CLEARED,) and not any(found.spec)):
        return None
    return found._tiling


def sharding_type(tensor: torch.Tensor) -> ShardingType | None:
    if (tiling := tiling_of(tensor)) is None:
        return None
    copies = tiling.tiles().shape[-1]
    if copies == len(tiling.grid.devices):
        return ShardingType.REPLICATED
    return ShardingType.TILED if copies == 1 else ShardingType.PARTIAL


def is_split(tensor: torch.Tensor) -> bool:
    return sharding_type(tensor) in (ShardingType.TILED, ShardingType.PARTIAL)


def sharding_spec(tensor: torch.Tensor) -> str:
    if (tiling := tiling_of(tensor)) is None:
        return ""
    tiles = tiling.tiles()
    if tiles.shape[-1] == tiles.size:
        return "{replicated}"
    sizes, ending = tiling.parts, ""
    if tiles.shape[-1] > 1:
        sizes, ending = tiles.shape, " last_tile_dim_replicate"
    return f"{{devices=[{','.join(map(str, sizes))}]{','.join(map(str, tiles.flat))}{ending}}}"
