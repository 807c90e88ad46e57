"""PyTorch/XLA's meshes, each of which holds a `lazuli.Mesh`."""

import ast
import importlib
import math
import re
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

import lazuli
from _lazuli.compat.runtime import global_runtime_device_count
from _lazuli.compat.spmd.mode import is_spmd, use_spmd
from _lazuli.xla import pjrt

__all__ = [
    "HybridMesh", "Mesh", "PartitionSpec", "get_1d_mesh", "get_global_mesh", "set_global_mesh",
]  # fmt: skip

PartitionSpec = tuple[tuple[int | str, ...] | int | str | None, ...]


class OpSharding(NamedTuple):
    """The arguments of `lazuli.shard`."""

    mesh: lazuli.Mesh
    spec: Any


def _usable(names: Sequence[str]) -> tuple[str, ...]:
    """Lazuli's names are words, and PyTorch/XLA's any text."""
    return tuple(re.sub(r"\W", lambda m: f"_{ord(m[0])}_", name, flags=re.ASCII) for name in names)


class Mesh:
    def __init__(
        self,
        device_ids: Iterable[int],
        mesh_shape: Sequence[int],
        axis_names: Sequence[str] | None = None,
    ) -> None:
        if is_spmd():
            use_spmd()  # The script may have set the variable after its imports.
        names = [f"axis{n}" for n in range(len(mesh_shape))] if axis_names is None else axis_names
        self._own = lazuli.Mesh(mesh_shape, _usable(names), devices=device_ids)
        self.device_ids, self.mesh_shape = np.array(self._own.devices), self._own.shape
        self.axis_names = None if axis_names is None else tuple(axis_names)

    def size(self) -> int:
        return math.prod(self.mesh_shape)

    def shape(self) -> OrderedDict[Any, int]:
        names: Sequence[Any] = self.axis_names or range(len(self.mesh_shape))
        return OrderedDict(zip(names, self.mesh_shape, strict=True))

    def get_logical_mesh(self) -> np.ndarray:
        return self.device_ids.reshape(self.mesh_shape)

    def get_axis_name_idx(self, name: str) -> int | None:
        names = self.axis_names or ()
        return names.index(name) if name in names else None

    def _numbered(self, entry: Any) -> Any:
        if isinstance(entry, (tuple, list)):
            return tuple([self._numbered(part) for part in entry])
        if not isinstance(entry, str):
            return entry
        if (number := self.get_axis_name_idx(entry)) is None:
            raise ValueError(f"the mesh has no axis {entry!r}; its names are {self.axis_names}")
        return number

    def get_op_sharding(self, partition_spec: PartitionSpec) -> OpSharding:
        if not isinstance(partition_spec, (tuple, list)):
            raise TypeError(f"a partition spec is a tuple, not {partition_spec!r}")
        return OpSharding(self._own, self._numbered(partition_spec))

    def __str__(self) -> str:
        shape_and_names = {"mesh_shape": self.mesh_shape, "axis_names": self.axis_names}
        return str({"device_ids": self.device_ids.tolist()} | shape_and_names)

    @staticmethod
    def from_str(mesh_str: str) -> "Mesh | None":
        try:
            return Mesh(**ast.literal_eval(mesh_str))
        except (SyntaxError, TypeError, ValueError):
            return None


class _Device:
    """What JAX's `mesh_utils` asks of a device."""

    def __init__(self, attributes: dict[str, Any]) -> None:
        platform, _, number = attributes["name"].partition(":")
        self.platform, self.id, self.device_kind = platform.lower(), int(number), ""
        vars(self).update(attributes)


class HybridMesh(Mesh):
    """JAX orders the devices. `dcn_mesh_shape` spans slices or, without any, processes."""

    def __init__(
        self,
        *,
        ici_mesh_shape: Sequence[int],
        dcn_mesh_shape: Sequence[int] | None = None,
        axis_names: Sequence[str] | None = None,
    ) -> None:
        inner, outer = tuple(ici_mesh_shape), tuple(dcn_mesh_shape or [1] * len(ici_mesh_shape))
        if len(inner) != len(outer):
            raise ValueError(f"the shapes {inner} and {outer} of a hybrid mesh differ in length")
        self.ici_mesh_shape, self.dcn_mesh_shape = inner, outer
        pjrt.jax()  # For its errors.
        from jax.experimental import mesh_utils

        # By its public name, under which a script can describe another topology.
        listed = importlib.import_module("torch_xla.runtime").global_runtime_device_attributes()
        devices = sorted(map(_Device, listed), key=lambda device: device.id)
        if math.prod(outer) == 1:
            grid = mesh_utils.create_device_mesh(inner, devices, allow_split_physical_axes=True)
        else:
            has_slices = len({getattr(device, "slice_index", 0) for device in devices}) > 1
            grid = mesh_utils.create_hybrid_device_mesh(
                inner,
                outer,
                devices,
                process_is_granule=not has_slices,
                allow_split_physical_axes=True,
            )
        super().__init__([device.id for device in grid.flat], grid.shape, axis_names)


_global_mesh: Mesh | None = None


def set_global_mesh(mesh: Mesh | None) -> None:
    global _global_mesh
    _global_mesh = mesh


def get_global_mesh() -> Mesh | None:
    return _global_mesh


def get_1d_mesh(axis_name: str | None = None) -> Mesh:
    count = global_runtime_device_count()
    return Mesh(range(count), (count,), None if axis_name is None else (axis_name,))
