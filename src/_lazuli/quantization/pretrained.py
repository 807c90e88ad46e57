"""Transformers' `save_pretrained` and `from_pretrained`, for quantized models.

The saved configuration lists the matrices. It is made from the model as it is saved, so it is right
however the model was quantized, and a loaded model is like one that has just been quantized.
"""

import collections
import re
from typing import Any

import torch
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from _lazuli.quantization.filter import QuantizedFilter
from _lazuli.quantization.layers import (
    PREFIX,
    Convolution,
    QuantizedLayer,
    as_matrices,
    convert,
    kind_of,
    prepare_modules,
    weight_keys,
)
from _lazuli.quantization.matrix import VERSION, QuantizedMatrix, QuantizedWeight, version_fault

_METHOD = "lazuli"
_FILTER = "int8/filter"


def _description(model: torch.nn.Module) -> dict[str, str]:
    """For each weight, its bits and group size, or the name of the one that it is tied to."""
    described, first = {}, dict[QuantizedWeight, str]()
    for path, layer in model.named_modules(remove_duplicate=False):
        for key, matrix in layer.matrices().items() if isinstance(layer, QuantizedLayer) else ():
            name = f"{path}.{key}"
            is_filter = isinstance(matrix, QuantizedFilter)
            own = _FILTER if is_filter else f"int{matrix.bits}/{matrix.group_size}"
            described[name] = first.get(matrix, own)
            first.setdefault(matrix, name)
    return described


def save(save_pretrained: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    model.config.quantization_config = _Config(VERSION, _description(model))
    try:
        # The conversions to older layouts split and transpose floats, which words are not.
        return save_pretrained(model, *args, **kwargs | {"save_original_format": False})
    finally:
        del model.config.quantization_config


def _bad_config(what: str) -> ValueError:
    return ValueError(f"the quantization_config in config.json {what}")


@register_quantization_config(_METHOD)
class _Config(QuantizationConfigMixin):
    def __init__(self, version: object = None, weights: Any = None, **_: Any) -> None:
        if fault := version_fault(version):
            raise _bad_config(fault)
        if not isinstance(weights, dict) or not all(isinstance(x, str) for x in weights.values()):
            raise _bad_config("is damaged: it has no table of weights")
        self.quant_method, self.version, self.weights = _METHOD, version, weights


@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer):
    requires_calibration = True  # It only loads what is quantized already.
    is_trainable = True

    def is_serializable(self) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        layers: dict[Any, dict[str, QuantizedWeight]] = collections.defaultdict(dict)
        matrices: dict[str, QuantizedWeight] = {}
        for name, (source, layout) in self._wanted(model).items():
            path, _dot, key = name.rpartition(".")
            layer = model.get_submodule(path)
            kind = kind_of(type(layer))
            if not kind or key not in weight_keys(layer) or (kind is Convolution) != (not layout):
                raise _bad_config(f"lists {name}, which this model cannot have quantized")
            if source in matrices:
                matrices[source].is_shared = True
            else:
                matrices[source] = (
                    QuantizedMatrix.blank(as_matrices(layer, key), *layout)
                    if layout
                    else QuantizedFilter.blank(layer)
                )
                for pattern, dtype in _dtype_plan(model, matrices[source].dtype).items():
                    if re.search(pattern, name):
                        matrices[source].dtype = dtype
            layers[layer][key] = matrices[source]
            ties = model.all_tied_weights_keys.items()
            model.all_tied_weights_keys = {a: b for a, b in ties if name not in (a, b)}
        for layer, its_matrices in layers.items():
            if set(its_matrices) != set(weight_keys(layer)):
                raise _bad_config(f"is damaged: it lists only a part of a {type(layer).__name__}")
            convert(layer, {key: its_matrices[key] for key in weight_keys(layer)})
        prepare_modules(model)
        if plan := vars(model).get("dtype_plan"):  # T5's "wo" would match "words", and cast them.
            model.dtype_plan = {rf"^(?!.+\.{PREFIX}).{{0,}}{key}": to for key, to in plan.items()}
        markers = {rf"(^|\.){re.escape(name)}$" for name in self.quantization_config.weights}
        ignored = model._keys_to_ignore_on_load_unexpected
        holder = set if isinstance(ignored, set) else list  # Releases differ in which they expect.
        model._keys_to_ignore_on_load_unexpected = holder({*(ignored or ()), *markers})

    def _wanted(self, model: Any) -> dict[str, tuple[str, tuple[int, int] | None]]:
        """By the model's name for a weight: the saved name of its matrix, and bits and group size.

        A filter has neither. The model may have another head than the saved one, or none.
        """
        saved, prefix = self.quantization_config.weights, f"{model.base_model_prefix}."
        names = dict(model.named_parameters(remove_duplicate=False))
        wanted = {}
        for name, entry in saved.items():
            source = entry if entry in saved else name
            layout = re.fullmatch(r"int([48])/([1-9]\d{0,8})", saved[source])
            if saved[source] != _FILTER and (not layout or int(layout[2]) % 8 != 0):
                raise _bad_config(f"is damaged: it gives {name} as {entry!r}")
            spellings = (name, prefix + name, name.removeprefix(prefix))
            if own := next((spelling for spelling in spellings if spelling in names), None):
                wanted[own] = source, (int(layout[1]), int(layout[2])) if layout else None
        if model.config.architectures != [type(model).__name__]:
            for target, source in model.all_tied_weights_keys.items():
                if source in wanted:
                    wanted.setdefault(target, wanted[source])
        return wanted

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        for name, matrix in model.named_modules():
            if isinstance(matrix, QuantizedWeight):
                if fault := matrix.fault_of(*_loaded(matrix)):
                    raise ValueError(f"the saved {name} {fault}")
                matrix.adopt(matrix.format)
                matrix.settle()
        self.remove_quantization_config(model)
        for module in model.modules():
            vars(getattr(module, "config", self)).pop("_is_quantized", None)


def _dtype_plan(model: Any, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """The weights that keep a type of their own. Transformers 5.0 has them as an attribute."""
    return model._get_dtype_plan(dtype) if hasattr(model, "_get_dtype_plan") else model.dtype_plan


def _loaded(matrix: QuantizedWeight) -> list[torch.Tensor | None]:
    """Transformers fills a buffer that the file lacks with whatever is in memory."""
    tensors = [getattr(matrix, key) for key in matrix.keys]
    return [x if getattr(x, "_is_hf_initialized", False) else None for x in tensors]
