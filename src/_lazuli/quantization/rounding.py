"""What a quantized product sees of its input. The generated kernels round the same, bit for bit.

A group has a step, each of its blocks a whole number of steps as its unit, and each value a signed
byte of units. So an outlier coarsens only its block, and a group's sum is still one integer.
"""

import math

import torch
from torch import Tensor

# By bits: the largest group that is one block, and the largest block of any other.
_WHOLE, _BLOCKS = {8: 32, 4: 64}, {8: 16, 4: 64}
# A denormal step is too coarse to keep the quotient in range.
_LEAST_STEP = 2.0**-120


def _bounds(blocks: Tensor, bits: int) -> tuple[Tensor, float]:
    """Each block's bound, and the units that it may come to.

    Against bytes, several blocks keep AVX2's sums within 16 bits: see csrc/ir/coding.h.
    """
    if bits == 4 or blocks.shape[-2] == 1:
        return blocks.abs().amax(-1, keepdim=True), 127
    # Eighths add up without overflow.
    eighths = (blocks.abs() * 0.125).unflatten(-1, (blocks.shape[-1] // 4, 2, 2))
    halves = pairs = eighths[..., 0] + eighths[..., 1]
    while halves.shape[-2] > 1:
        halves = torch.add(*halves.chunk(2, -2))
    return pairs.maximum(halves * 0.5).amax((-2, -1))[..., None], 15.5


def rounded(input: Tensor, bits: int, group_size: int) -> Tensor:
    """In fp32. A group with a value that is not finite becomes NaN."""
    columns = input.shape[-1]
    block = group_size if group_size <= _WHOLE[bits] else math.gcd(group_size, _BLOCKS[bits])
    count = group_size // block
    padded = torch.nn.functional.pad(input.float(), (0, -columns % group_size))
    blocks = padded.unflatten(-1, (padded.shape[-1] // group_size, count, block))
    bounds, span = _bounds(blocks, bits)
    # A group's sum has to stay within 32 bits.
    most = 1 if count == 1 else min(max((1 << 14) // count, 1), 256)
    steps = (bounds.amax(-2, keepdim=True) / (span * most)).clamp(min=_LEAST_STEP)
    units = (bounds / (steps * span)).ceil().clamp(1, most) * steps
    return ((blocks / units).round() * units).flatten(-3)[..., :columns]
