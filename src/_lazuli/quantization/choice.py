"""Which of a model's weights are quantized, and why the others are not."""

import collections
import dataclasses
import fnmatch
from collections.abc import Callable, Iterable

from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from _lazuli.quantization.layers import (
    Convolution,
    Embedding,
    Experts,
    QuantizedLayer,
    computes_by_itself,
    kind_of,
    weight_keys,
)
from _lazuli.quantization.operator import FLOATS

Skip = str | Iterable[str] | Callable[[str, nn.Module], bool] | None
# Layers that nobody would expect to hear about.
_AS_ASKED = "skipped"


@dataclasses.dataclass
class Unit:
    """Layers that hold the same weights, by their names. It is usually one layer."""

    layers: dict[str, nn.Module]

    @property
    def name(self) -> str:
        return next(iter(self.layers))

    @property
    def layer(self) -> nn.Module:
        return self.layers[self.name]

    @property
    def convolves(self) -> bool:
        return kind_of(type(self.layer)) is Convolution

    @property
    def multiplies(self) -> bool:
        return any(kind_of(type(layer)) is not Embedding for layer in self.layers.values())


def _matches(name: str, pattern: str) -> bool:
    """A pattern stands for whole parts of a name, anywhere in it."""
    return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")


def _skipped(modules: dict[str, nn.Module], skip: Skip) -> set[str]:
    """The names that `skip` chooses, with all below them."""
    if callable(skip):
        chosen = {name for name, module in modules.items() if skip(name, module)}
    else:
        chosen = set()
        for pattern in [skip] if isinstance(skip, str) else skip or ():
            if not isinstance(pattern, str):
                raise TypeError(f"skip takes names or a function, not a {type(pattern).__name__}")
            if not (found := {name for name in modules if _matches(name, pattern)}):
                raise ValueError(f"skip names {pattern!r}, but the model has no such module")
            chosen |= found
    for name, module in modules.items():
        # peft's adapters are made of linear layers, which have to be trained.
        chosen.update(
            f"{name}.{part}".lstrip(".") for part in getattr(module, "adapter_layer_names", ())
        )
        if name and name.rpartition(".")[0] in chosen:
            chosen.add(name)
    return chosen


def _why_left(layer: nn.Module) -> str:
    if isinstance(layer, NonDynamicallyQuantizableLinear):
        return "attention reads the weight itself"
    if computes_by_itself(type(layer)) or "forward" in vars(layer):
        return "a forward of its own"
    if getattr(layer, "max_norm", None) is not None:
        return "max_norm rewrites the weight"
    for key in weight_keys(layer):
        weight = layer._parameters.get(key)
        if type(weight) is not nn.Parameter or weight.is_sparse:
            return "the weight is no plain parameter"
        if weight.dtype not in FLOATS:
            return f"the weight is {weight.dtype}"
        kind = kind_of(type(layer))
        has_rank = kind is Convolution or weight.dim() == (3 if kind is Experts else 2)
        if not has_rank or weight.numel() == 0:
            return "the weight is no matrix"
    return ""


def choose(
    model: nn.Module, skip: Skip, is_calibrated: bool
) -> tuple[list[Unit], dict[str, list[str]]]:
    """What to quantize; and, by reason, the layers that stay float though `skip` is not why."""
    modules = dict(model.named_modules(remove_duplicate=False))
    skipped = _skipped(modules, skip)
    reasons = {
        name: _AS_ASKED if name in skipped else _why_left(module)
        for name, module in modules.items()
        if kind_of(type(module)) and not isinstance(module, QuantizedLayer)
    }
    holders = collections.defaultdict(set)
    for name, module in modules.items():
        for key, weight in module.named_parameters(recurse=False, remove_duplicate=False):
            holders[id(weight)].add((name, key))

    alike: dict[object, dict[str, nn.Module]] = collections.defaultdict(dict)
    for name in (name for name, reason in reasons.items() if not reason):
        layer = modules[name]
        weights = tuple(id(getattr(layer, key)) for key in weight_keys(layer))
        alike[weights, getattr(kind_of(type(layer)), "is_transposed", False)][name] = layer

    units = []
    for unit in map(Unit, alike.values()):
        # While anything holds the float weight, a quantized copy would only add memory.
        if all(
            holders[id(getattr(unit.layer, key))] == {(name, key) for name in unit.layers}
            for key in weight_keys(unit.layer)
        ):
            units.append(unit)
        else:
            reasons |= dict.fromkeys(unit.layers, "tied to a weight that stays float")
    left = collections.defaultdict(list)
    for name, reason in reasons.items():
        is_wanted = is_calibrated or kind_of(type(modules[name])) is not Convolution
        if is_wanted and reason not in ("", _AS_ASKED):
            left[reason].append(name)
    return units, left
