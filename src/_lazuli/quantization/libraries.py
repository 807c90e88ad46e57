"""Tells Transformers and peft of quantized layers, when the user imports them."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from _lazuli.adapters.patching import Adapter, wrap
from _lazuli.quantization.layers import Experts, QuantizedLayer
from _lazuli.quantization.stand_in import StandIn


def _adapt_transformers(module: Any) -> None:
    from _lazuli.quantization import pretrained

    wrap(module.PreTrainedModel, "save_pretrained", pretrained.save)


def _copy_for_training(
    update: Any, wrapper: Any, /, adapter_name: str, *args: Any, **kwargs: Any
) -> None:
    """peft trains a copy of a head. Of a quantized copy, only the bias would learn."""
    update(wrapper, adapter_name, *args, **kwargs)
    copy = wrapper.modules_to_save[adapter_name]
    for layer in [module for module in copy.modules() if isinstance(module, QuantizedLayer)]:
        layer.restore()
        layer.requires_grad_(adapter_name == wrapper.active_adapter)


def _inject(inject: Any, tuner: Any, /, model: Any, *args: Any, **kwargs: Any) -> Any:
    """peft looks for some targets, such as experts, among the parameters."""
    layers = [module for module in model.modules() if isinstance(module, QuantizedLayer)]
    for layer in layers:
        layer._parameters.update({key: getattr(layer, key) for key in layer.matrices()})
    try:
        return inject(tuner, model, *args, **kwargs)
    finally:
        for layer in (layer for layer in layers if isinstance(layer, QuantizedLayer)):
            layer._parameters.update(dict.fromkeys(layer.matrices()))


def _merge(merge: Any, /, *args: Any, **kwargs: Any) -> Any:
    """peft compares two addresses to see a tie, and asking for an address makes a weight float."""
    with mock.patch.object(StandIn, "data_ptr", lambda tensor: id(tensor.weight or tensor)):
        return merge(*args, **kwargs)


@contextlib.contextmanager
def _updated(wrapper: Any, adapters: list[str]) -> Iterator[None]:
    layer = wrapper.get_base_layer()
    before = getattr(layer, "updates", {})
    factors = [wrapper.get_delta_factors(name) for name in adapters if name in wrapper.lora_A]
    layer.updates = before | {wrapper.parameter_name: factors}
    try:
        yield
    finally:
        layer.updates = before


def _activate(activate: Any, wrapper: Any, adapters: list[str], /) -> Any:
    """peft parametrizes the weights, which makes them float. Older ones give no other way."""
    has_factors = hasattr(wrapper, "get_delta_factors")
    layer = wrapper.get_base_layer()
    is_packed = isinstance(layer, Experts) and layer.quantized_down_proj.dtype != torch.float64
    return (_updated if has_factors and is_packed else activate)(wrapper, adapters)


def _adapt_peft(module: Any) -> None:
    wrap(module.utils.ModulesToSaveWrapper, "update", _copy_for_training)
    wrap(module.tuners.tuners_utils.BaseTuner, "inject_adapter", _inject)
    wrap(module.tuners.tuners_utils.BaseTuner, "merge_and_unload", _merge)
    wrap(module.tuners.lora.ParamWrapper, "_activate_lora", _activate)


def install() -> None:
    Adapter(
        "saving and loading quantized models",
        "transformers.modeling_utils",
        ">=5.17,<6",
        _adapt_transformers,
    ).install()
    Adapter("adapting quantized models", "peft", ">=0.18,<1", _adapt_peft).install()
