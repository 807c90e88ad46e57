"""`lazuli.quantize`."""

import logging
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from tqdm import tqdm

from _lazuli.quantization.calibration import as_batches
from _lazuli.quantization.choice import Skip, Unit, choose
from _lazuli.quantization.convolutions import Outcome, calibrate
from _lazuli.quantization.freeing import is_mapped, leave_checkpoint, page_out, return_free_memory
from _lazuli.quantization.layers import (
    as_matrices,
    convert,
    follow_saved_state,
    prepare_modules,
    weight_keys,
)
from _lazuli.quantization.matrix import QuantizedMatrix
from _lazuli.quantization.search import importance_of_columns, largest_magnitude, search
from _lazuli.quantization.workers import Workers

Model = TypeVar("Model", bound=nn.Module)

_BITS = {"int8": 8, "int4": 4}
# Larger groups are faster. These are the largest with which SmolLM2 stays truer than it does in
# llama.cpp. A row gets the one that pads it least.
_GROUP_SIZES = {8: tuple(range(256, 32, -32)), 4: (64,)}
# The report names so many of the convolutions that lose most.
_MOST_NAMED = 3
# Returning memory takes about a millisecond, and the search for this many weights far longer.
_WEIGHTS_BETWEEN_RETURNS = 1 << 22
# A job that ends sooner shows no progress.
_QUIET_SECONDS = 2

_log = logging.getLogger("lazuli")


def quantize(
    model: Model,
    dtype: str = "int8",
    *,
    group_size: int | None = None,
    skip: Skip = None,
    calibration: Iterable[Any] | None = None,
    progress: bool = True,
) -> Model:
    """Turns the linear layers, embeddings and experts of `model` to "int8" or "int4", in place.

    `group_size` neighbouring weights of a row share a scale and an offset. `skip` is the names or
    patterns of modules to leave, or a function of a name and a module that says whether to.

    With `calibration`, convolutions become int8 too. It is batches like those that the model will
    see, each a tensor, a tuple of arguments or a dict of them.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"lazuli.quantize takes a torch.nn.Module, not a {type(model).__name__}")
    if not isinstance(dtype, str) or dtype not in _BITS:
        raise ValueError(f"lazuli.quantize has no type {dtype!r}; the types are 'int8' and 'int4'")
    bits = _BITS[dtype]
    size = 8 if group_size is None else group_size
    if not isinstance(size, int) or size <= 0 or size % 8 != 0:
        raise ValueError(f"group_size must be a positive multiple of 8, not {size!r}")
    batches = None if calibration is None else as_batches(calibration)
    units, left = choose(model, skip, batches is not None)
    convolutions = [unit for unit in units if unit.convolves]
    # On the meta device there is nothing to calibrate, and a saved state will say what was done.
    calibrated = [unit for unit in convolutions if batches and not unit.layer.weight.is_meta]
    units = [unit for unit in units if not unit.convolves]
    was_mapped = any(
        is_mapped(getattr(u.layer, k)) for u in units + calibrated for k in weight_keys(u.layer)
    )
    # The words have to serve in training too, and be the same in any context.
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        Workers() as workers,
    ):
        outcome = calibrate(model, calibrated, batches or [], workers) if calibrated else Outcome()
        _Job(model, units, bits, group_size, workers).run(progress)
        outcome.apply()
        if was_mapped:
            leave_checkpoint(model)
    for unit in convolutions:
        if unit.layer not in outcome.filters:
            unit.layer.register_load_state_dict_pre_hook(follow_saved_state)
    prepare_modules(model)
    _report(model, left | outcome.left, outcome.losses)
    if not (units or left or calibrated or any(u.layer.weight.is_meta for u in convolutions)):
        advice = " Convolutions need calibration=." if convolutions else ""
        _log.warning(
            "lazuli: quantize finds no layer to quantize in %s.%s", type(model).__name__, advice
        )
    return model


def _report(model: nn.Module, left: dict[str, list[str]], losses: dict[str, float]) -> None:
    name = type(model).__name__
    for reason, names in left.items():
        which = (names[0] or name) + (f" and {len(names) - 1} more" if len(names) > 1 else "")
        _log.warning("lazuli: quantize leaves %s in floats: %s.", which, reason)
    if losses:
        worst = sorted(losses, key=losses.__getitem__, reverse=True)[:_MOST_NAMED]
        _log.warning(
            "lazuli: of %d convolutions in int8, these lose most of their result: %s.",
            len(losses),
            ", ".join(f"{key or name} {losses[key]:.1%}" for key in worst),
        )


def _on_host(weight: Tensor) -> Iterator[Tensor]:
    """Each matrix of a stack, or the only one."""
    yield from weight.cpu().reshape(-1, *weight.shape[-2:])
    page_out(weight)


class _Job:
    def __init__(
        self,
        model: nn.Module,
        units: list[Unit],
        bits: int,
        group_size: int | None,
        workers: Workers,
    ) -> None:
        self._units, self._bits, self._group_size = units, bits, group_size
        self._map = workers.map
        tables = (m.num_embeddings for m in model.modules() if isinstance(m, nn.Embedding))
        self._vocabulary = max(tables, default=0)
        self._importance: dict[tuple[str, int], Tensor] = {}

    def run(self, shows_progress: bool) -> None:
        """No layer changes before all are known to be fit."""
        sizes = [sum(self._survey(u, key) for key in weight_keys(u.layer)) for u in self._units]
        unreturned = 0
        with tqdm(
            desc="lazuli: quantizing",
            total=sum(sizes),
            unit=" weights",
            unit_scale=True,
            delay=_QUIET_SECONDS,
            disable=not shows_progress,
        ) as progress:
            for unit, size in zip(self._units, sizes, strict=True):
                matrices = {key: self._quantized(unit, key) for key in weight_keys(unit.layer)}
                for layer in dict.fromkeys(unit.layers.values()):
                    convert(layer, matrices)
                unreturned += size
                if unreturned >= _WEIGHTS_BETWEEN_RETURNS or unit is self._units[-1]:
                    return_free_memory(next(iter(matrices.values())).words.device)
                    unreturned = 0
                progress.update(size)

    def _bits_of(self, unit: Unit) -> int:
        """Each error in the scores of a vocabulary reaches the result, so they keep 8 bits."""
        is_tied = len({isinstance(layer, nn.Embedding) for layer in unit.layers.values()}) == 2
        outputs = getattr(unit.layer, "out_features", None)
        is_head = unit is self._units[-1] and outputs == self._vocabulary
        return 8 if is_tied or is_head else self._bits

    def _siblings(self, unit: Unit, weight: Tensor) -> tuple[str, int] | None:
        """Layers of one parent and width mostly read one input, as queries, keys and values do."""
        if weight.dim() > 2 or not unit.multiplies:
            return None
        # peft moves a layer into a wrapper of its own, which must not part it from its siblings.
        return unit.name.removesuffix(".base_layer").rpartition(".")[0], weight.shape[1]

    def _survey(self, unit: Unit, key: str) -> int:
        weight, name = as_matrices(unit.layer, key), f"{unit.name}.{key}".lstrip(".")
        if weight.device.type not in ("cpu", "lazuli", "meta"):
            raise ValueError(f"cannot quantize {name} on {weight.device}: move it to the CPU")
        for matrix in () if weight.is_meta else _on_host(weight):
            # The margin is for offsets, which bfloat16 rounds.
            if not largest_magnitude(matrix, self._map) < 1e38:
                raise ValueError(f"cannot quantize {name}, which holds NaN, infinity or 1e38")
            if siblings := self._siblings(unit, weight):
                own = importance_of_columns(matrix, self._map)
                self._importance[siblings] = own.maximum(self._importance.get(siblings, own))
        return weight.numel()

    def _quantized(self, unit: Unit, key: str) -> QuantizedMatrix:
        weight, bits = as_matrices(unit.layer, key), self._bits_of(unit)
        columns = weight.shape[-1]
        sizes = (self._group_size,) if self._group_size else _GROUP_SIZES[bits]
        size = min((min(n, columns + -columns % 8) for n in sizes), key=lambda n: -columns % n)
        if weight.is_meta:
            result = QuantizedMatrix.blank(weight, bits, size)
        else:
            parts = [
                search(matrix, bits, size, self._importance_of(unit, weight, matrix), self._map)
                for matrix in _on_host(weight)
            ]
            words = parts[0] if weight.dim() == 2 else torch.stack(parts)
            result = QuantizedMatrix(words, bits, size, columns, weight.dtype).to(weight.device)
        result.is_shared, result.has_default_size = len(unit.layers) > 1, not self._group_size
        return result

    def _importance_of(self, unit: Unit, weight: Tensor, matrix: Tensor) -> Tensor | None:
        if siblings := self._siblings(unit, weight):
            return self._importance[siblings]
        return importance_of_columns(matrix, self._map) if weight.dim() > 2 else None
