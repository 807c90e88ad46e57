"""`lazuli::quantized_convolution`. Its CPU kernel is the definition that generated ones follow.

Each channel of the input is multiplied by its positive factor, rounded, and kept within 256 codes,
of which `zero` stands for 0. NaN gets the lowest. Each channel of the result is its scale times the
sum of codes times bytes, plus its offset. `numbers` are the factors, scales and offsets, as fp32's
bits.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from _lazuli.quantization.operator import FLOATS, call_operator, register_autocast

# The words of a filter that one sum of 16 bits may cover, if csrc/ir/coding.h's bound holds.
BLOCKS = (4, 2, 1)

_library = torch.library.Library("lazuli", "FRAGMENT")
_library.define(
    "quantized_convolution(Tensor input, Tensor words, Tensor numbers, int[] stride, "
    "int[] padding, int[] dilation, int groups, int zero, int block) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
OPERATOR = torch.ops.lazuli.quantized_convolution.default


@dataclasses.dataclass(frozen=True)
class Layout:
    """Of a filter's bytes, four to a word, with the channels innermost and padded to 8.

    They are [outputs, kernel..., inputs of a group], or if each group has one input,
    [outputs of a group, kernel..., groups].
    """

    inputs: int
    outputs: int
    groups: int

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self.groups == self.inputs

    def shape_of_words(self, kernel: Sequence[int]) -> tuple[int, ...]:
        rows = self.outputs // self.groups if self.is_depthwise else self.outputs
        channels = self.groups if self.is_depthwise else self.inputs // self.groups
        return rows, *kernel, (channels + 7) // 8 * 2

    def pack(self, codes: Tensor) -> Tensor:
        """From [outputs, inputs of a group, kernel...]."""
        if self.is_depthwise:
            codes = codes[:, 0].unflatten(0, (self.groups, -1)).transpose(0, 1)
        codes = codes.movedim(1, -1).to(torch.int8)
        padded = torch.nn.functional.pad(codes, (0, -codes.shape[-1] % 8))
        return padded.flatten().view(torch.int32).view(*padded.shape[:-1], -1)

    def unpack(self, words: Tensor) -> Tensor:
        codes = words.flatten().view(torch.int8).view(*words.shape[:-1], -1).movedim(-1, 1)
        if self.is_depthwise:
            return codes[:, : self.groups].transpose(0, 1).flatten(0, 1)[:, None]
        return codes[:, : self.inputs // self.groups]

    def parts(self, numbers: Tensor) -> Sequence[Tensor]:
        """The factors, the scales and the offsets."""
        return numbers.view(torch.float32).split([self.inputs, self.outputs, self.outputs])

    def for_each_output(self, of_inputs: Tensor) -> Tensor:
        """As [outputs, inputs of a group]."""
        return of_inputs.view(self.groups, -1).repeat_interleave(self.outputs // self.groups, 0)

    def dequantize(self, words: Tensor, numbers: Tensor) -> Tensor:
        """The float filter that they stand for."""
        factors, scales, _ = self.parts(numbers)
        codes = self.unpack(words).float()
        units = self.for_each_output(factors) * scales[:, None]
        return codes * units.view(*units.shape, *[1] * (codes.dim() - 2))


def quantized_convolution(input: Tensor, *arguments: Any) -> Tensor:
    return call_operator(OPERATOR, input, *arguments)


def _layout_of(input: Tensor, numbers: Tensor, groups: int) -> Layout:
    return Layout(input.shape[1], (numbers.shape[0] - input.shape[1]) // 2, groups)


def _empty_result(input: Tensor, words: Tensor, numbers: Tensor, *options: Any) -> Tensor:
    stride, padding, dilation, groups, zero, block = options

    def require(holds: bool, what: str) -> None:
        if holds is True:  # The first `_check` imports SymPy.
            return
        torch._check(
            holds,
            lambda: (
                f"quantized_convolution: {what}, but got an input of {input.dtype} "
                f"{list(input.shape)}, words of {list(words.shape)} and the options {options}"
            ),
        )

    kernel = words.shape[1:-1]
    require(input.dtype in FLOATS, "the input must be float32, bfloat16 or float16")
    require(words.dtype == numbers.dtype == torch.int32, "the words and numbers must be int32")
    require(input.device == words.device == numbers.device, "all must be on one device")
    require(input.dim() == words.dim() > 2, "the input must have the filter's dimensions")
    require({len(stride), len(padding), len(dilation)} == {len(kernel)}, "so must the options")
    require(min(*stride, *dilation, groups) > 0 <= min(padding), "the options must be positive")
    require(numbers.dim() == 1, "the numbers must be a vector")
    layout = _layout_of(input, numbers, groups)
    for holds in (
        numbers.shape[0] == layout.inputs + 2 * layout.outputs,
        *(count > 0 and count % groups == 0 for count in (layout.inputs, layout.outputs)),
        words.shape == layout.shape_of_words(kernel),
    ):
        require(holds, "the filter must fit the input's channels")
    require(zero in range(0, 256, 2), "zero must be an even byte")
    require(block in BLOCKS and words.shape[-1] % block == 0, "blocks must be whole")
    sizes = []
    for size, taps, step, around, gap in zip(input.shape[2:], kernel, *options[:3], strict=True):
        room = size + 2 * around - (taps - 1) * gap - 1
        require(room >= 0, "the padded input must be as large as the filter")
        sizes.append(room // step + 1)
    return input.new_empty((input.shape[0], layout.outputs, *sizes))


def _convolve(input: Tensor, weight: Tensor, options: Sequence[Any]) -> Tensor:
    stride, padding, dilation, groups = options[:4]
    return torch.convolution(
        input, weight, None, stride, padding, dilation, False, [0] * len(stride), groups
    )


def decomposed(input: Tensor, words: Tensor, numbers: Tensor, *options: Any) -> Tensor:
    """The operator in ATen's."""
    stride, padding, dilation, groups, zero, _ = options
    layout = _layout_of(input, numbers, groups)
    factors, scales, offsets = (x.view(-1, *[1] * len(stride)) for x in layout.parts(numbers))
    steps = input.float() * factors
    codes = steps.where(steps > -zero, -zero).clamp(max=255 - zero).round()
    codes = torch.nn.functional.pad(codes, [n for n in padding[::-1] for _ in range(2)]) + zero
    sums = _convolve(
        codes, layout.unpack(words).float(), (stride, [0] * len(stride), dilation, groups)
    )
    return (sums * scales + offsets).to(input.dtype)


def _on_cpu(input: Tensor, *arguments: Any) -> Tensor:
    return _empty_result(input, *arguments).copy_(decomposed(input, *arguments))


def _weight_for(input: Tensor, words: Tensor, numbers: Tensor, groups: int) -> Tensor:
    return _layout_of(input, numbers, groups).dequantize(words, numbers).to(input.dtype)


class _StraightThrough(torch.autograd.Function):
    """The gradient passes through the rounding of the input, and saves no float weight."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, words: Tensor, numbers: Tensor, *options: Any) -> Tensor:
        with torch._C._AutoDispatchBelowAutograd():
            result = OPERATOR(input, words, numbers, *options)
        ctx.shape, ctx.options = input.shape, options
        ctx.save_for_backward(words, numbers)
        ctx.save_for_forward(words, numbers)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        stride, padding, dilation, groups = ctx.options[:4]
        like = grad.new_empty(()).expand(ctx.shape)
        weight = _weight_for(like, *ctx.saved_tensors, groups)  # type: ignore[call-arg]
        sliding = stride, padding, dilation, False, [0] * len(stride), groups
        wanted = True, False, False
        grads = torch.ops.aten.convolution_backward(grad, like, weight, None, *sliding, wanted)
        return grads[0], *[None] * 8

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Any) -> Tensor:
        words, numbers = ctx.saved_tensors
        return _convolve(tangent, _weight_for(tangent, words, numbers, ctx.options[3]), ctx.options)


def _with_autograd(input: Tensor, words: Tensor, numbers: Tensor, *options: Any) -> Tensor:
    """As for `quantized_linear`."""
    if not any(map(torch._C._functorch.is_gradtrackingtensor, (input, words, numbers))):
        return _StraightThrough.apply(input, words, numbers, *options)
    constant = input.detach()
    with torch._C._AutoDispatchBelowAutograd():
        result = OPERATOR(constant, words, numbers, *options)
    weight = _weight_for(input, words, numbers, options[3])
    return result + _convolve(input - constant, weight, options)


def _batched(info: Any, dims: Sequence[Any], *arguments: Any) -> tuple[Tensor, int]:
    if dims[1] is None and dims[2] is None:
        inputs = arguments[0].movedim(dims[0], 0)
        return OPERATOR(inputs.flatten(0, 1), *arguments[1:]).unflatten(0, inputs.shape[:2]), 0
    each = (
        [x] * info.batch_size if dim is None else x.unbind(dim)
        for x, dim in zip(arguments[:3], dims[:3], strict=True)
    )
    results = [OPERATOR(*tensors, *arguments[3:]) for tensors in zip(*each, strict=True)]
    return torch.stack(results), 0


_library.impl(OPERATOR, _on_cpu, "CPU")
torch.library.register_fake(OPERATOR, _empty_result, lib=_library)
_library.impl(OPERATOR, _with_autograd, "Autograd")
torch.library.register_vmap(OPERATOR, _batched, lib=_library)
register_autocast(OPERATOR)
