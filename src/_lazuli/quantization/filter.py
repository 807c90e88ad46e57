"""The module that holds a convolution's quantized filter, and what it saves and loads."""

from typing import Any, Self

import torch
from torch import Tensor

from _lazuli.quantization.convolution import BLOCKS, Layout
from _lazuli.quantization.matrix import QuantizedWeight, checksum

VERSION = 1


def like_signed_sums(halves: Tensor) -> Tensor:
    """Of codes as [rows, blocks, words, 2 halves, 2 bytes]: the larger sum of either sign."""
    return (halves.abs().sum((2, 4), True) + halves.sum((2, 4), True).abs()) / 2


class QuantizedFilter(QuantizedWeight):
    """`convolution.py` says what its tensors hold."""

    keys = ("words", "numbers", "format")
    numbers: Tensor
    format: Tensor  # The version, the groups, the zero, the block, and the others' CRC-32.

    def __init__(
        self, words: Tensor, numbers: Tensor, layout: Layout, zero: int, block: int, dtype: Any
    ) -> None:
        fields = [VERSION, layout.groups, zero, block, checksum(words, numbers)]
        super().__init__(dtype, fields, words=words, numbers=numbers)
        self.layout, self.zero, self.block = layout, zero, block

    @classmethod
    def blank(cls, layer: Any) -> Self:
        """For a float layer, to be loaded."""
        layout, like = Layout(layer.in_channels, layer.out_channels, layer.groups), layer.weight
        words, numbers = (
            torch.zeros(shape, dtype=torch.int32, device=like.device)
            for shape in (
                layout.shape_of_words(layer.kernel_size),
                (layout.inputs + 2 * layout.outputs,),
            )
        )
        return cls(words, numbers, layout, 0, 1, like.dtype)

    def extra_repr(self) -> str:
        return "int8"

    def float_shape(self) -> tuple[int, ...]:
        layout = self.layout
        return layout.outputs, layout.inputs // layout.groups, *self.words.shape[1:-1]

    def dequantized(self, words: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        numbers = self.numbers.to(words.device)
        return self.layout.dequantize(words, numbers).to(dtype or self.dtype).contiguous()

    def fault_of_contents(self, fields: list[int], *tensors: Tensor) -> str:
        (_, groups, zero, block, crc), words = fields, tensors[0]
        for key, tensor in zip(self.keys, tensors, strict=False):
            own = getattr(self, key)
            if groups != self.layout.groups or (tensor.dtype, tensor.shape) != (
                own.dtype,
                own.shape,
            ):
                return (
                    f"is another filter: its {key} are {tensor.dtype} {list(tensor.shape)} in "
                    f"{groups} groups, and should be torch.int32 {list(own.shape)} in "
                    f"{self.layout.groups}"
                )
        if checksum(*tensors) != crc:
            return "is damaged: its checksum does not match"
        if zero not in range(0, 256, 2) or block not in BLOCKS or words.shape[-1] % block != 0:
            return f"is damaged: its format gives a zero of {zero} and blocks of {block}"
        # The kernels would wrap around.
        codes = words.detach().cpu().flatten().view(torch.int8).view(len(words), -1, block, 2, 2)
        if not self.layout.is_depthwise and like_signed_sums(codes.short()).max() > 128:
            return f"is damaged: its bytes are too large for blocks of {block}"
        if not (self.layout.parts(tensors[1].detach().cpu())[0] > 0).all():
            return "is damaged: a factor of its input is not positive"
        return ""

    def version_fault(self, version: object) -> str:
        known = f"this Lazuli reads version {VERSION}"
        return "" if version == VERSION else f"has version {version} of the format, and {known}"

    def adopt(self, format: Tensor) -> None:
        self.zero, self.block = format.tolist()[2:4]
