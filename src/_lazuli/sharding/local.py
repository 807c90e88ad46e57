"""The shards that this process holds, as CPU tensors."""

from collections.abc import Callable

import numpy as np
import torch

from _lazuli import _C
from _lazuli.sharding.mesh import Mesh, Spec
from _lazuli.sharding.tensors import shard, sharding, text_of
from _lazuli.xla import pjrt, spmd

_NAMES = {getattr(torch, full): short for short, full in pjrt.DTYPES.items()}


def _as_bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


class LocalShards:
    """Of a tensor with a sharding by its own dimensions. Devices go by their numbers."""

    def __init__(self, tensor: torch.Tensor) -> None:
        found = sharding(tensor)
        if found is None or not self.exist_for(tensor):
            raise ValueError("the tensor is not sharded along its own dimensions")
        self.tensor, self.sharding = tensor.detach(), found
        self._text = found._tiling.text
        self._place = spmd.placement((_NAMES[tensor.dtype], self._text, True))
        # The elements on each device of this process.
        self.indices = {n: self._place.tiling.elements(at) for n, at in self._place.own.items()}

    @property
    def are_all(self) -> bool:
        """Whether no other process has any."""
        return len(self.indices) == len(self.sharding.mesh.devices)

    @staticmethod
    def exist_for(tensor: torch.Tensor) -> bool:
        found = sharding(tensor)
        return found is not None and found.shape == tensor.shape and tensor.dtype in _NAMES

    def _is_stored_so(self) -> bool:
        tensor = self.tensor
        is_plain = tensor.is_contiguous() and not tensor.is_neg()
        return is_plain and _C.shardings_of(tensor)[0] == self._text

    def _new(self) -> torch.Tensor:
        like = torch.empty(self.tensor.shape, dtype=self.tensor.dtype, device="lazuli")
        return shard(like, self.sharding.mesh, self.sharding.spec, gradients=False)

    def readable(self) -> "LocalShards":
        """Shards that `read` takes with no step, which all processes would have to run."""
        if self._is_stored_so():
            return self
        copy = self._new().copy_(self.tensor)
        _C.sync()
        return LocalShards(copy)

    def read(self, device: int) -> torch.Tensor:
        part = self._place.get(_C.array_of(self.readable().tensor), device)
        made = torch.empty(part.shape, dtype=self.tensor.dtype, device="cpu")
        made.view(-1).view(torch.uint8).numpy()[:] = _as_bytes(part)
        return made

    def write(self, shard_of: Callable[[int], torch.Tensor]) -> None:
        """Overwrites the tensor. All processes call it."""

        def array_of(device: int) -> np.ndarray:
            part = shard_of(device).detach().to("cpu", self.tensor.dtype).resolve_neg()
            data = part.contiguous().view(-1).view(torch.uint8).numpy()
            return data.view(self._place.dtype).reshape(part.shape)

        target = self.tensor if self._is_stored_so() else self._new()
        _C.set_array(target, self._place.put(array_of))
        if target is self.tensor:
            torch.autograd.graph.increment_version(target)
        else:
            self.tensor.copy_(target)


def from_local(part: torch.Tensor, mesh: Mesh, spec: Spec) -> torch.Tensor:
    """A sharded tensor, of which each process gives the part that its devices hold.

    Processes whose devices hold the same elements have to give the same values.
    """
    if not isinstance(part, torch.Tensor) or part.dtype not in _NAMES:
        raise TypeError(f"expected a tensor of real numbers, not {getattr(part, 'dtype', part)}")
    shard(torch.empty(0, device="lazuli"), mesh, ())  # For its errors.
    place = spmd.placement((_NAMES[part.dtype], text_of(mesh, spec, part.shape), True))
    held = [sorted({at[dim] for at in place.own.values()}) for dim in range(part.dim())]
    parts = place.tiling.parts
    if all(len(own) == count for own, count in zip(held, parts, strict=True)):
        return shard(part.detach().to("lazuli", copy=True), mesh, spec)
    shape = []
    for dim, (size, own, count) in enumerate(zip(part.shape, held, parts, strict=True)):
        if len(own) < count and size % len(own):
            raise ValueError(
                f"this process has {len(own)} shards of dimension {dim}, which do not divide "
                f"the {size} elements of its part"
            )
        shape.append(size * count // len(own))
    whole = shard(torch.empty(shape, dtype=part.dtype, device="lazuli"), mesh, spec)
    if whole.numel() > 0:
        shards, host = LocalShards(whole), part.detach().cpu()

        def shard_of(device: int) -> torch.Tensor:
            steps = shards.sharding.shard_shape
            starts = [own.index(at) for own, at in zip(held, place.own[device], strict=True)]
            return host[
                tuple(slice(i * n, (i + 1) * n) for i, n in zip(starts, steps, strict=True))
            ]

        shards.write(shard_of)
    return whole
