"""The inputs of random programs. Each follows from its arguments, so a report can be run again."""

import torch

from _lazuli.quantization.convolution import Layout
from _lazuli.quantization.words import CODES, pack


def _generator(seed):
    return torch.Generator().manual_seed(seed)


def eighths(shape, dtype, seed):
    """Small multiples of 1/8, or small integers: most results are exact in any order."""
    values = torch.randint(-16, 17, shape, generator=_generator(seed))
    return (values / 8 if dtype.is_floating_point else values // 4).to(dtype)


def normal(shape, seed, scale=1, offset=0, outlier=None, channels_last=False):
    """With `channels_last`, a matrix is column-major."""
    generator = _generator(seed)
    values = torch.randn(shape, generator=generator) * scale + offset
    if outlier is not None:
        values.view(-1)[torch.randint(values.numel(), (), generator=generator)] = outlier
    dim = 1 if len(shape) > 2 else 0
    return values.movedim(dim, -1).contiguous().movedim(-1, dim) if channels_last else values


def uniform(shape, seed):
    return torch.rand(shape, generator=_generator(seed))


def random_words(rows, columns, bits, group_size, seed=0):
    """A quantized matrix."""
    groups, (low, high) = (rows, -(-columns // group_size)), CODES[bits]
    scales = uniform(groups, seed) / high
    codes = low + indices((*groups, group_size), high + 1 - low, seed + 1)
    return pack(codes, scales, normal(groups, seed + 2) / 8 - scales * (low + high) / 2, bits)


def indices(shape, bound, seed):
    return torch.randint(bound, shape, generator=_generator(seed))


def distinct_indices(count, bound, seed):
    return torch.randperm(bound, generator=_generator(seed))[:count]


def random_filter(inputs, outputs, groups, kernel, block, seed=0):
    """The words and numbers of a quantized convolution. Many halves are at their block's bound."""
    layout, most = Layout(inputs, outputs, groups), 64 // block
    codes = (indices((outputs, inputs // groups, *kernel), 8 * most, seed) - 4 * most).clamp(
        -most, most
    )
    scales = uniform((outputs,), seed + 1) / (most * 128 * codes[0].numel() ** 0.5)
    factors, offsets = 2.0 ** indices((inputs,), 3, seed + 2) / 2, normal((outputs,), seed + 3)
    return layout.pack(codes), torch.cat([factors, scales, offsets]).view(torch.int32)
