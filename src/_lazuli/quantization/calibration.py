"""Runs a model on the user's batches, to learn what its convolutions see and what they lose."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only


@dataclasses.dataclass
class Channels:
    """Of the values that each channel has had."""

    least: Tensor
    greatest: Tensor
    sums: Tensor
    squares: Tensor
    count: int

    @classmethod
    def of(cls, x: Tensor, spatial_dims: int) -> "Channels":
        dims = [dim for dim in range(x.dim()) if dim != x.dim() - spatial_dims - 1]
        x = x.float()
        parts = x.amin(dims), x.amax(dims), x.sum(dims), x.square().sum(dims)
        least, greatest, sums, squares = (part.double() for part in parts)
        return cls(least, greatest, sums, squares, x.numel() // len(least))

    def cpu(self) -> "Channels":
        parts = self.least, self.greatest, self.sums, self.squares
        least, greatest, sums, squares = (part.cpu() for part in parts)
        return Channels(least, greatest, sums, squares, self.count)

    def joined(self, other: "Channels | None") -> "Channels":
        if other is None:
            return self
        ends = self.least.minimum(other.least), self.greatest.maximum(other.greatest)
        totals = self.sums + other.sums, self.squares + other.squares
        return Channels(*ends, *totals, self.count + other.count)

    @property
    def mean(self) -> Tensor:
        return self.sums / self.count

    @property
    def variance(self) -> Tensor:
        return (self.squares / self.count - self.mean.square()).clamp(min=0)


def as_batches(calibration: Any) -> list[Any]:
    if isinstance(calibration, Tensor | Mapping | str) or not isinstance(calibration, Iterable):
        raise TypeError(
            f"calibration takes batches, not a {type(calibration).__name__}: put it in a list"
        )
    batches = list(calibration)
    if not batches:
        raise ValueError("calibration has no batch")
    for batch in batches:
        if not isinstance(batch, Tensor | tuple | list | Mapping):
            raise TypeError(
                "a batch of calibration is a tensor, a tuple of arguments or a dict of them, "
                f"not a {type(batch).__name__}"
            )
    return batches


def observe(
    model: nn.Module,
    batches: list[Any],
    layers: Iterable[nn.Module],
    watch: Callable[[Any, Tensor, Tensor], None],
) -> None:
    """`watch` gets each of `layers` as it runs, with its input and its result."""

    def hook(layer: nn.Module, args: Any, kwargs: Any, output: Tensor) -> None:
        if output.numel() > 0:
            watch(layer, args[0] if args else kwargs["input"], output)

    modes = {module: module.training for module in model.modules()}
    device = next(model.parameters()).device
    with contextlib.ExitStack() as cleanup:
        for layer in layers:
            handle = layer.register_forward_hook(hook, with_kwargs=True, prepend=True)
            cleanup.callback(handle.remove)
        # Batch norm must not learn from these.
        for module, mode in modes.items():
            cleanup.callback(setattr, module, "training", mode)
            module.training = False
        for number, batch in enumerate(batches):
            given = dict(batch) if isinstance(batch, Mapping) else batch
            given = tree_map_only(Tensor, lambda x: x.to(device), given)
            try:
                if isinstance(given, dict):
                    model(**given)
                else:
                    model(*([given] if isinstance(given, Tensor) else given))
            except Exception as error:
                error.add_note(f"lazuli.quantize was calling the model with batch {number}.")
                raise
