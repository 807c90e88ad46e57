"""Quantized layers. Each keeps its identity, hooks and bias, and its class becomes a subclass."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from _lazuli.callbacks import hidden_from_dynamo
from _lazuli.quantization.convolution import quantized_convolution
from _lazuli.quantization.experts import routed_product
from _lazuli.quantization.filter import QuantizedFilter
from _lazuli.quantization.matrix import QuantizedMatrix, QuantizedWeight
from _lazuli.quantization.operator import quantized_linear
from _lazuli.quantization.stand_in import StandIn
from _lazuli.quantization.traced import as_weight
from _lazuli.quantization.weight import LAYERS, Weight

# The matrix that replaces `weight` is the submodule `quantized_weight`.
PREFIX = "quantized_"
# Saved under the weight's own name. A float layer finds that the shape is wrong, even if it lets
# keys be missing, and so does not go on with random weights.
_MARKER = list(b"quantized by Lazuli")


def _weight_property(key: str) -> property:
    def get(layer: "QuantizedLayer") -> Tensor:
        given = layer._parameters.get(key)
        if given is not None and given.is_floating_point():
            return given
        weight = Weight(getattr(layer, PREFIX + key), layer.is_transposed)
        if torch.compiler.is_compiling():  # A tracer drops the work if nothing reads it.
            return as_weight(weight.dequantized())
        return weight.stand_in()

    # Between two graphs it must give the stand-in, and not be compiled by itself.
    return property(hidden_from_dynamo(get))


def _weight_of(value: object) -> Weight | None:
    """If it is a layer's weight that is still quantized."""
    weight = value.weight if isinstance(value, StandIn) else None
    return weight if weight and not weight.matrix.successor else None


class QuantizedLayer(nn.Module):
    """What the kinds of layer have in common.

    A weight keeps its slot among the parameters, empty, which is what PyTorch's utilities look for.
    """

    float_class: Any
    is_transposed = False  # The float weight is [inputs, outputs].

    def matrices(self) -> dict[str, Any]:
        """By the names of the weights that they stand for."""
        parts = self._modules.items()
        return {k.removeprefix(PREFIX): m for k, m in parts if isinstance(m, QuantizedWeight)}

    def has_floats(self, key: str) -> bool:
        """Whether floats stand in the place of the matrix, as they may in a `functional_call`."""
        given = self._parameters.get(key)
        if given is None:
            return PREFIX + key not in self._modules
        if (weight := _weight_of(given)) and weight.matrix is self._modules.get(PREFIX + key):
            self._parameters[key] = None  # The call has put back what it found.
            return False
        return given.is_floating_point()

    def restore(self) -> None:
        """Becomes the float layer again, with its weights as they are now, and frozen."""
        matrices, is_transposed = self.matrices(), self.is_transposed
        LAYERS.discard(self)
        # A class that was derived from its own, as for a parametrized bias, has to stay.
        if type(self) is _quantized_class(self.float_class):
            self.__class__ = self.float_class
        for key in matrices:
            del self._modules[PREFIX + key]
        for key, matrix in matrices.items():
            if key in self._parameters:
                self._parameters[key] = Weight(matrix, is_transposed).realize()

    def __setattr__(self, name: str, value: Any) -> None:
        matrix = self.__dict__.get("_modules", {}).get(PREFIX + name)
        if matrix is None:
            super().__setattr__(name, value)
        elif (weight := _weight_of(value)) and weight.is_transposed == self.is_transposed:
            weight.matrix.is_shared |= weight.matrix is not matrix
            setattr(self, PREFIX + name, weight.matrix)
        elif value is None or isinstance(value, nn.Parameter):
            self.__delattr__(name)
            setattr(self, name, value)
        else:
            raise TypeError(f"{name} must be a torch.nn.Parameter, not a {type(value)}")

    def __delattr__(self, name: str) -> None:
        if PREFIX + name in self._modules:
            self._parameters.pop(name, None)
            self.restore()
        else:
            super().__delattr__(name)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        for key in self.matrices():
            self.has_floats(key)
        return super()._apply(*args, **kwargs)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for key, matrix in self.matrices().items():
            if not self.has_floats(key) and not matrix.words.is_meta:
                destination[prefix + key] = torch.tensor(_MARKER, dtype=torch.uint8, device="cpu")
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        for key in self.matrices():
            if not self.has_floats(key) and getattr(state_dict.pop(prefix + key, 0), "ndim", 0) > 1:
                fault = "is not quantized: load it before lazuli.quantize"
                args[-1].append(f"the saved {prefix}{key} {fault}")
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle cannot name a class that was made while the program ran."""
        return _blank_layer, (self.float_class,), self.__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._parameters = self._parameters | dict.fromkeys(self.matrices())
        self._modules = self._modules.copy()  # A shallow copy may be restored by itself.
        LAYERS.add(self)


class Linear(QuantizedLayer):
    quantized_weight: QuantizedMatrix
    bias: Tensor | None
    weight = _weight_property("weight")

    def forward(self, input: Tensor) -> Tensor:
        if self.has_floats("weight") or input.dtype == torch.float64:
            return super().forward(input)
        matrix, bias = self.quantized_weight, self.bias
        if input.shape[-1:] != (matrix.columns,):
            raise RuntimeError(
                f"a layer of {matrix.columns} inputs cannot take a tensor of {list(input.shape)}"
            )
        output = quantized_linear(input, matrix.words, matrix.bits)
        return output if bias is None else output + bias.to(output.dtype)


class Conv1D(Linear):
    is_transposed = True


class Embedding(QuantizedLayer):
    quantized_weight: QuantizedMatrix
    weight = _weight_property("weight")

    def forward(self, input: Tensor) -> Tensor:
        if self.has_floats("weight"):
            return super().forward(input)
        matrix = self.quantized_weight
        rows = nn.functional.embedding(input, matrix.words.flatten(1))
        return matrix.dequantized(rows.unflatten(-1, matrix.words.shape[1:]))


def convolve(layer: Any, filter: QuantizedFilter, input: Tensor) -> Tensor:
    """What a convolution of PyTorch's computes, with this filter for its weight."""
    dims, padding = len(layer.kernel_size), layer.padding
    if input.dim() not in (dims + 1, dims + 2) or input.shape[-dims - 1] != layer.in_channels:
        raise RuntimeError(
            f"a {dims}-D convolution of {layer.in_channels} channels cannot take a tensor of "
            f"{list(input.shape)}"
        )
    if input.dim() == dims + 1:
        return convolve(layer, filter, input[None])[0]
    if layer.padding_mode != "zeros" or isinstance(padding, str):
        mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
        input = nn.functional.pad(input, layer._reversed_padding_repeated_twice, mode)
        padding = (0,) * dims
    sliding = layer.stride, padding, layer.dilation, layer.groups
    output = quantized_convolution(
        input, filter.words, filter.numbers, *sliding, filter.zero, filter.block
    )
    if layer.bias is None:
        return output
    return output + layer.bias.to(output.dtype).view(-1, *(1,) * dims)


class Convolution(QuantizedLayer):
    quantized_weight: QuantizedFilter
    weight = _weight_property("weight")

    def forward(self, input: Tensor) -> Tensor:
        if self.has_floats("weight") or input.dtype == torch.float64:
            return super().forward(input)
        return convolve(self, self.quantized_weight, input)


def follow_saved_state(layer: nn.Module, state_dict: Any, prefix: str, *_: Any) -> None:
    """A hook for loading. Only calibration knew whether a convolution was to be quantized."""
    is_quantized = f"{prefix}{PREFIX}weight.format" in state_dict
    if is_quantized and not isinstance(layer, QuantizedLayer):
        convert(layer, {"weight": QuantizedFilter.blank(layer)})
        state_dict.pop(prefix + "weight", None)


class Experts(QuantizedLayer):
    """Those of Transformers that have `use_experts_implementation`, which sets these flags."""

    has_gate = True  # Before Transformers 5.3, all have one.
    has_bias: bool
    # By weight, the updates `scale * left @ right` that are added to it, each of low rank.
    updates: dict[str, list[tuple[Tensor, Tensor, float]]]
    gate_up_proj = _weight_property("gate_up_proj")
    up_proj = _weight_property("up_proj")
    down_proj = _weight_property("down_proj")

    def _project(self, key: str, rows: Tensor, experts: Tensor) -> Tensor:
        matrix = getattr(self, PREFIX + key)
        output = routed_product(rows, matrix.words, matrix.bits, experts)
        for left, right, scale in getattr(self, "updates", {}).get(key, ()):
            first, second = (left, right) if self.is_transposed else (right.mT, left.mT)
            output = output + (rows[:, None] @ first[experts] @ second[experts])[:, 0] * scale
        if self.has_bias:
            output = output + getattr(self, f"{key}_bias")[experts].to(output.dtype)
        return output

    def forward(
        self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor:
        if hidden_states.dtype == torch.float64 or any(
            self.has_floats(k) for k in weight_keys(self)
        ):
            return super().forward(hidden_states, top_k_index, top_k_weights)
        # An index past the last expert chooses none.
        last = len(self.quantized_down_proj.words) - 1
        experts, shares = (
            top_k_index.flatten().clamp(max=last),
            top_k_weights * (top_k_index <= last),
        )
        rows = hidden_states[:, None].expand(-1, top_k_index.shape[1], -1).flatten(0, 1)
        if self.has_gate:
            rows = self._apply_gate(self._project("gate_up_proj", rows, experts))
        else:
            rows = self.act_fn(self._project("up_proj", rows, experts))
        rows = self._project("down_proj", rows, experts)
        if getattr(self, "has_post_expert_norm", False):
            rows = self._apply_post_expert_norm(rows, experts)
        return (rows.unflatten(0, shares.shape) * shares[..., None]).sum(1).to(hidden_states.dtype)


def _first_with_forward(cls: type) -> Any:
    owners = (c for c in cls.__mro__[::-1] if c is not nn.Module and "forward" in vars(c))
    return next(owners, nn.Module)


def kind_of(cls: type) -> type[QuantizedLayer] | None:
    base = _first_with_forward(cls)
    if (base.__module__, base.__name__) == ("transformers.pytorch_utils", "Conv1D"):
        return Conv1D
    if getattr(base.forward, "__globals__", {}).get("__name__") == "transformers.integrations.moe":
        return Experts
    if base in (nn.Conv1d, nn.Conv2d, nn.Conv3d):
        return Convolution
    return {nn.Linear: Linear, nn.Embedding: Embedding}.get(base)


def computes_by_itself(cls: type) -> bool:
    """Whether a subclass has a `forward` that does not pass the work on to its base's."""
    own, base = (getattr(c, "_conv_forward", None) for c in (cls, _first_with_forward(cls)))
    if own is not base:
        return True
    owners = [c for c in cls.__mro__ if c is not nn.Module and "forward" in vars(c)]
    codes = (getattr(inspect.unwrap(vars(c)["forward"]), "__code__", None) for c in owners[:-1])
    return not all(code and {"super", "forward"} <= set(code.co_names) for code in codes)


@functools.cache
def _quantized_class(cls: type) -> Any:
    """A subclass keeps its own `forward`, whose `super().forward` is then the quantized one."""
    base = _first_with_forward(cls)
    bases: Any = (kind_of(cls), cls) if cls is base else (cls, _quantized_class(base))
    return type(f"Quantized{cls.__name__}", bases, {"float_class": cls, "__module__": __name__})


def _blank_layer(cls: type) -> QuantizedLayer:
    return object.__new__(_quantized_class(cls))


def weight_keys(layer: nn.Module) -> tuple[str, ...]:
    if not isinstance(layer, Experts) and kind_of(type(layer)) is not Experts:
        return ("weight",)
    return "gate_up_proj" if getattr(layer, "has_gate", True) else "up_proj", "down_proj"


def as_matrices(layer: nn.Module, key: str) -> Tensor:
    """A float layer's weight, with its inputs last."""
    weight = getattr(layer, key).detach()
    is_transposed = kind_of(type(layer)) is Conv1D or (key != "weight" and layer.is_transposed)
    return weight.mT if is_transposed else weight


def convert(layer: nn.Module, matrices: Mapping[str, QuantizedWeight]) -> None:
    """Puts matrices in the place of the weights of those names."""
    float_class: type = type(layer)
    for key, matrix in matrices.items():
        setattr(layer, key, None)
        layer.add_module(PREFIX + key, matrix.train(layer.training))
    layer.__class__ = _quantized_class(float_class)
    LAYERS.add(layer)


def prepare_modules(model: nn.Module) -> None:
    """Mends what the modules around quantized layers assume of them."""
    for module in model.modules():
        matrix = next((m for m in module.modules() if isinstance(m, QuantizedWeight)), None)
        if matrix is None:
            continue
        # PyTorch's encoder has fast paths that read its layers' weights and never call them.
        if isinstance(module, nn.TransformerEncoder | nn.TransformerEncoderLayer):
            is_layer = isinstance(module, nn.TransformerEncoderLayer)
            setattr(module, "activation_relu_or_gelu" if is_layer else "use_nested_tensor", False)
        is_model = module is model or any(hasattr(type(module), x) for x in ("device", "dtype"))
        if is_model and not any(p.is_floating_point() for p in module.parameters()):
            matrix.add_anchor()


def is_quantized(model: nn.Module) -> bool:
    return any(isinstance(layer, QuantizedLayer) for layer in model.modules())
