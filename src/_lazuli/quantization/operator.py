"""`lazuli::quantized_linear`. Its CPU kernel is the definition that the generated ones follow."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from _lazuli.quantization.rounding import rounded
from _lazuli.quantization.words import CODES, dequantize, group_size_of

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
# Dequantized at a time: few enough to stay in cache, and enough to hide the Python.
_CHUNK_WEIGHTS = 1 << 19

_library = torch.library.Library("lazuli", "FRAGMENT")
_library.define(
    "quantized_linear(Tensor input, Tensor weight, int bits) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
OPERATOR = torch.ops.lazuli.quantized_linear.default


def call_operator(operator: Any, input: Tensor, *arguments: Any) -> Tensor:
    """With no derivative to take, it skips the kernels that are Python."""
    if torch.compiler.is_compiling() or type(input) is not Tensor or has_derivative(input):
        return operator(input, *arguments)
    with torch._C._AutoDispatchBelowAutograd(), torch._C.DisableTorchFunctionSubclass():
        return operator(input, *arguments)


def quantized_linear(input: Tensor, weight: Tensor, bits: int) -> Tensor:
    return call_operator(OPERATOR, input, weight, bits)


def has_derivative(input: Tensor) -> bool:
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(input)
    return input.requires_grad or is_wrapped or forward_ad._current_level >= 0


def _check(input: Tensor, weight: Tensor, bits: int) -> None:
    def require(holds: bool, what: str) -> None:
        if holds is True:  # The first `_check` imports SymPy.
            return
        torch._check(
            holds,
            lambda: (
                f"quantized_linear: {what}, but got an input of {input.dtype} {list(input.shape)}, "
                f"a weight of {weight.dtype} {list(weight.shape)}, and {bits} bits"
            ),
        )

    require(bits in CODES, "bits must be 8 or 4")
    require(input.dtype in FLOATS, "the input must be float32, bfloat16 or float16")
    require(input.dim() > 0, "the input must have a dimension")
    require(weight.dtype == torch.int32, "the weight must be int32")
    require(weight.dim() == 3, "the weight must be [rows, groups, words]")
    require(input.device == weight.device, "both must be on one device")
    size = group_size_of(weight, bits)
    require(size > 0 and size % 8 == 0, "a group must be a header and a multiple of 8 codes")
    groups = (input.shape[-1] + size - 1) // size
    require(groups == weight.shape[1], "the weight's groups must just cover the input's columns")


def _empty_result(input: Tensor, weight: Tensor, bits: int) -> Tensor:
    _check(input, weight, bits)
    return input.new_empty((*input.shape[:-1], weight.shape[0]))


def _on_cpu(input: Tensor, weight: Tensor, bits: int) -> Tensor:
    result, columns = _empty_result(input, weight, bits), input.shape[-1]
    left = rounded(input, bits, group_size_of(weight, bits))
    rows = max(1, _CHUNK_WEIGHTS // max(1, columns))
    for start in range(0, len(weight), rows):
        part = slice(start, start + rows)
        result[..., part] = left @ dequantize(weight[part], bits, columns).T
    return result


def decomposed(input: Tensor, weight: Tensor, bits: int) -> Tensor:
    """The operator in ATen's, for tracers that do not know it."""
    left = rounded(input, bits, group_size_of(weight, bits))
    return (left @ dequantize(weight, bits, input.shape[-1]).T).to(input.dtype)


class _StraightThrough(torch.autograd.Function):
    """The gradient passes through the rounding of the input, and saves no float weight."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bits: int) -> Tensor:
        with torch._C._AutoDispatchBelowAutograd():
            result = OPERATOR(input, weight, bits)
        ctx.bits, ctx.columns = bits, input.shape[-1]
        ctx.save_for_backward(weight)
        ctx.save_for_forward(weight)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        weight = dequantize(ctx.saved_tensors[0], ctx.bits, ctx.columns)
        return grad @ weight.to(grad.dtype), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Any) -> Tensor:
        return tangent @ dequantize(ctx.saved_tensors[0], ctx.bits, ctx.columns).to(tangent.dtype).T


def _with_autograd(input: Tensor, weight: Tensor, bits: int) -> Tensor:
    """`register_autograd` has no forward mode, and `torch.func` refuses what it makes."""
    if not any(map(torch._C._functorch.is_gradtrackingtensor, (input, weight))):
        return _StraightThrough.apply(input, weight, bits)
    constant = input.detach()
    with torch._C._AutoDispatchBelowAutograd():
        result = OPERATOR(constant, weight, bits)
    # A zero, with the derivatives of the float product.
    return result + (input - constant) @ dequantize(weight, bits, input.shape[-1]).to(input.dtype).T


def _batched(
    info: Any, dims: tuple[int | None, ...], input: Tensor, weight: Tensor, bits: int
) -> tuple[Tensor, int]:
    inputs = input[None] if dims[0] is None else input.movedim(dims[0], 0)
    if dims[1] is None:
        return OPERATOR(inputs, weight, bits), 0
    pairs = zip(
        inputs.expand(info.batch_size, *inputs.shape[1:]), weight.unbind(dims[1]), strict=True
    )
    return torch.stack([OPERATOR(*pair, bits) for pair in pairs]), 0


def register_autocast(operator: Any) -> None:
    """As for `linear`. PyTorch's own would fix the type, which is the context's to choose."""

    def narrowed(key: torch._C.DispatchKey, input: Tensor, *others: Any) -> Tensor:
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(key)):
            if input.dtype in FLOATS:
                input = input.to(torch.get_autocast_dtype(input.device.type))
            return operator(input, *others)

    for key in (torch._C.DispatchKey.AutocastCPU, torch._C.DispatchKey.AutocastPrivateUse1):
        _library.impl(operator, functools.partial(narrowed, key), key.name)


_library.impl(OPERATOR, _on_cpu, "CPU")
torch.library.register_fake(OPERATOR, _empty_result, lib=_library)
_library.impl(OPERATOR, _with_autograd, "Autograd")
torch.library.register_vmap(OPERATOR, _batched, lib=_library)
register_autocast(OPERATOR)
