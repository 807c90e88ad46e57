"""Tells Transformers and peft of quantized layers, when the user imports them."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from _lazuli.adapters.patching import Adapter, faults, require, wrap
from _lazuli.quantization.layers import Experts, QuantizedLayer
from _lazuli.quantization.stand_in import StandIn

_FILES = "saving and loading quantized models"


def _register_quantizer(_: Any) -> None:
    importlib.import_module("_lazuli.quantization.pretrained")


def _is_quantized(model: torch.nn.Module) -> bool:
    return any(isinstance(layer, QuantizedLayer) and layer.matrices() for layer in model.modules())


def _save(save_pretrained: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not _is_quantized(model):
        return save_pretrained(model, *args, **kwargs)
    require(_FILES)
    from _lazuli.quantization import pretrained

    return pretrained.save(save_pretrained, model, *args, **kwargs)


def _start_model(start: Any, model: Any, /, config: Any, *args: Any, **kwargs: Any) -> None:
    """Transformers skips a quantizer that it does not know, and leaves its weights random."""
    saved = getattr(config, "quantization_config", None)
    if isinstance(saved, dict) and saved.get("quant_method") == "lazuli":
        require(_FILES)
    start(model, config, *args, **kwargs)


def _adapt_transformers(module: Any) -> None:
    wrap(module.PreTrainedModel, "save_pretrained", _save)
    if _FILES in faults:
        wrap(module.PreTrainedModel, "__init__", _start_model)


def _copy_for_training(
    update: Any, wrapper: Any, /, adapter_name: str, *args: Any, **kwargs: Any
) -> None:
    """peft trains a copy of a head. Of a quantized copy, only the bias would learn."""
    update(wrapper, adapter_name, *args, **kwargs)
    if not _is_quantized(wrapper):
        return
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


def _keep_packed(module: Any) -> None:
    wrap(module.tuners.tuners_utils.BaseTuner, "merge_and_unload", _merge)
    wrap(module.tuners.lora.ParamWrapper, "_activate_lora", _activate)


def install() -> None:
    """Those without which a result would be wrong apply to any version."""
    for adapter in (
        Adapter(_FILES, "transformers.modeling_utils", ">=5.0,<6", _register_quantizer),
        Adapter(
            "checking for quantized models", "transformers.modeling_utils", "", _adapt_transformers
        ),
        Adapter("training on top of a quantized model", "peft", "", _adapt_peft),
        Adapter("keeping adapted weights quantized", "peft", ">=0.18,<1", _keep_packed),
    ):
        adapter.install()
