"""Calibrates a model's convolutions, and decides which of them become integers."""

import collections
import dataclasses
from typing import Any

from torch import Tensor, nn

from _lazuli.quantization.calibration import Channels, observe
from _lazuli.quantization.choice import Unit
from _lazuli.quantization.filter import QuantizedFilter
from _lazuli.quantization.filter_search import corrected, search_filter
from _lazuli.quantization.layers import convert, convolve
from _lazuli.quantization.workers import Workers

# Usual layers lose 1 to 4% of their result's spread. One that loses more than this has outliers.
_MOST_LOSS = 0.1
# With fewer channels in a group, most of each word or of each vector would be padding.
_FEWEST_CHANNELS = 8


@dataclasses.dataclass
class Outcome:
    filters: dict[nn.Module, QuantizedFilter] = dataclasses.field(default_factory=dict)
    losses: dict[str, float] = dataclasses.field(default_factory=dict)
    left: dict[str, list[str]] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(list)
    )

    def apply(self) -> None:
        for layer, filter in self.filters.items():
            convert(layer, {"weight": filter})


def _is_faster(layer: Any) -> bool:
    inputs, outputs = layer.in_channels // layer.groups, layer.out_channels // layer.groups
    if inputs == outputs == 1:
        return layer.groups >= _FEWEST_CHANNELS
    # An image's three or four channels fill one word.
    is_image = layer.groups == 1 and inputs in (3, 4)
    return outputs >= _FEWEST_CHANNELS and (inputs >= _FEWEST_CHANNELS or is_image)


def calibrate(model: nn.Module, units: list[Unit], batches: list[Any], workers: Workers) -> Outcome:
    """It changes no layer. Each one's loss is measured on its float input."""
    outcome = Outcome()
    names: dict[Any, str] = {}
    for unit in units:
        if len(set(unit.layers.values())) > 1:
            outcome.left["it shares its weight with a layer of other inputs"].append(unit.name)
        elif not _is_faster(unit.layer):
            outcome.left["so few channels are faster in floats"].append(unit.name)
        else:
            names[unit.layer] = unit.name
    inputs: dict[Any, Channels] = {}
    results: dict[Any, Channels] = {}
    errors: dict[Any, Channels] = {}

    def note(table: dict[Any, Channels], layer: Any, x: Tensor) -> None:
        table[layer] = Channels.of(x, len(layer.kernel_size)).joined(table.get(layer))

    observe(model, batches, names, lambda layer, input, _: note(inputs, layer, input))
    inputs = {layer: seen.cpu() for layer, seen in inputs.items()}
    for layer, name in names.items():
        if layer not in inputs:
            outcome.left["calibration does not call it"].append(name)
        elif not inputs[layer].squares.isfinite().all():
            raise ValueError(f"cannot calibrate {name}, whose input holds NaN, infinity or 1e19")
        elif not layer.weight.detach().cpu().isfinite().all():
            raise ValueError(f"cannot quantize {name}.weight, which holds NaN or infinity")
    jobs = [(layer.weight.detach().cpu(), layer.groups, seen) for layer, seen in inputs.items()]
    found = workers.map(lambda job: search_filter(*job), jobs)
    filters = {layer: x.to(layer.weight.device) for layer, x in zip(inputs, found, strict=True)}

    def compare(layer: Any, input: Tensor, result: Tensor) -> None:
        note(results, layer, result)
        note(errors, layer, convolve(layer, filters[layer], input).float() - result.float())

    observe(model, batches, filters, compare)
    for layer, filter in filters.items():
        if layer not in errors:
            outcome.left["calibration does not call it"].append(names[layer])
            continue
        error = errors[layer].cpu()
        loss = _loss(error, results[layer].cpu())
        if loss <= _MOST_LOSS:
            outcome.filters[layer] = corrected(filter, error.mean).to(layer.weight.device)
            outcome.losses[names[layer]] = loss
        else:
            outcome.left[f"it would lose over {_MOST_LOSS:.0%} of its result"].append(names[layer])
    return outcome


def _loss(errors: Channels, results: Channels) -> float:
    """The error's spread over the result's. A result with no spread is judged by its size."""
    spread = results.variance.sum() + 1e-4 * results.mean.square().sum()
    return float((errors.variance.sum() / spread.clamp(min=1e-60)).sqrt())
