"""Tells Transformers and peft of quantized layers, when the user imports them."""

from typing import Any

from _lazuli.adapters.patching import Adapter, wrap
from _lazuli.quantization.layers import QuantizedLayer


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


def _adapt_peft(module: Any) -> None:
    wrap(module.utils.ModulesToSaveWrapper, "update", _copy_for_training)


def install() -> None:
    Adapter(
        "saving and loading quantized models",
        "transformers.modeling_utils",
        ">=5.17,<6",
        _adapt_transformers,
    ).install()
    Adapter("training a quantized head", "peft", ">=0.18,<1", _adapt_peft).install()
