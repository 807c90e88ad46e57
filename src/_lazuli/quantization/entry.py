"""`lazuli.quantize`."""

import logging
from collections.abc import Iterator
from typing import TypeVar

import torch
from torch import Tensor, nn
from tqdm import tqdm

from _lazuli.quantization.choice import Skip, Unit, choose
from _lazuli.quantization.freeing import is_mapped, leave_checkpoint, page_out, return_free_memory
from _lazuli.quantization.layers import as_matrices, convert, prepare_modules, weight_keys
from _lazuli.quantization.matrix import QuantizedMatrix
from _lazuli.quantization.search import importance_of_columns, search

Model = TypeVar("Model", bound=nn.Module)

_BITS = {"int8": 8, "int4": 4}
# Larger groups are faster. These are the largest with which SmolLM2 stays truer than it does in
# llama.cpp. With 8 bits, most of the error is that of the inputs, which share the groups.
_GROUP_SIZES = {8: 32, 4: 64}
# Returning memory takes about a millisecond, and the search for this many weights far longer.
_WEIGHTS_BETWEEN_RETURNS = 1 << 22
# A job that ends sooner shows no progress.
_QUIET_SECONDS = 2


def quantize(
    model: Model,
    dtype: str = "int8",
    *,
    group_size: int | None = None,
    skip: Skip = None,
    progress: bool = True,
) -> Model:
    """Turns the linear layers, embeddings and experts of `model` to "int8" or "int4", in place.

    `group_size` neighbouring weights of a row share a scale and an offset. `skip` is the names or
    patterns of modules to leave, or a function of a name and a module that says whether to.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"lazuli.quantize takes a torch.nn.Module, not a {type(model).__name__}")
    if not isinstance(dtype, str) or dtype not in _BITS:
        raise ValueError(f"lazuli.quantize has no type {dtype!r}; the types are 'int8' and 'int4'")
    bits = _BITS[dtype]
    size = _GROUP_SIZES[bits] if group_size is None else group_size
    if not isinstance(size, int) or size <= 0 or size % 8 != 0:
        raise ValueError(f"group_size must be a positive multiple of 8, not {size!r}")
    units, left = choose(model, skip)
    was_mapped = any(is_mapped(getattr(u.layer, k)) for u in units for k in weight_keys(u.layer))
    # The words have to serve in training too, and be the same in any context.
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
        _Job(model, units, bits, size).run(progress)
        if was_mapped:
            leave_checkpoint(model)
    prepare_modules(model)
    _report(model, bool(units), left)
    return model


def _report(model: nn.Module, found_any: bool, left: dict[str, list[str]]) -> None:
    log, name = logging.getLogger("lazuli"), type(model).__name__
    for reason, names in left.items():
        which = (names[0] or name) + (f" and {len(names) - 1} more" if len(names) > 1 else "")
        log.warning("lazuli: quantize leaves %s in floats: %s.", which, reason)
    if not found_any and not left:
        log.warning("lazuli: quantize finds no layer to quantize in %s.", name)


def _on_host(weight: Tensor) -> Iterator[Tensor]:
    """Each matrix of a stack, or the only one."""
    yield from weight.cpu().reshape(-1, *weight.shape[-2:])
    page_out(weight)


class _Job:
    def __init__(self, model: nn.Module, units: list[Unit], bits: int, group_size: int) -> None:
        self._units, self._bits, self._group_size = units, bits, group_size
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
            if not all(abs(end) < 1e38 for end in map(float, (matrix.amin(), matrix.amax()))):
                raise ValueError(f"cannot quantize {name}, which holds NaN, infinity or 1e38")
            if siblings := self._siblings(unit, weight):
                own = importance_of_columns(matrix)
                self._importance[siblings] = own.maximum(self._importance.get(siblings, own))
        return weight.numel()

    def _quantized(self, unit: Unit, key: str) -> QuantizedMatrix:
        weight, bits = as_matrices(unit.layer, key), self._bits_of(unit)
        columns = weight.shape[-1]
        size = min(self._group_size, columns + -columns % 8)
        if weight.is_meta:
            result = QuantizedMatrix.blank(weight, bits, size)
        else:
            parts = [
                search(matrix, bits, size, self._importance_of(unit, weight, matrix))
                for matrix in _on_host(weight)
            ]
            words = parts[0] if weight.dim() == 2 else torch.stack(parts)
            result = QuantizedMatrix(words, bits, size, columns, weight.dtype).to(weight.device)
        result.is_shared = len(unit.layers) > 1
        return result

    def _importance_of(self, unit: Unit, weight: Tensor, matrix: Tensor) -> Tensor | None:
        if siblings := self._siblings(unit, weight):
            return self._importance[siblings]
        return importance_of_columns(matrix) if weight.dim() > 2 else None
