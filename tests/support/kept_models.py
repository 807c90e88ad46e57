"""The models of the packages that tests/packages/format_N keeps, one for each kind of launch.

Their numbers come from a formula, so eager can give the right results again in every release.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn

from _lazuli.quantization.operator import quantized_linear


def numbers(*shape, seed=0):
    """In [-1, 1), with no short period, and exact in bf16."""
    index = torch.arange(math.prod(shape)) + 7919 * seed
    return ((index * index // 3 + index * 40503) % 65521 % 256 / 128 - 1).view(shape)


def quantized_words(rows, groups, words, seed):
    """Each group is a bf16 scale of 2^-7 with an offset of 0, and then its codes."""
    codes = (numbers(rows, groups, 4 * words, seed=seed) * 127).to(torch.int8).view(torch.int32)
    return F.pad(codes, (1, 0), value=0x3C00)


class Bands(nn.Module):
    """Its hidden layer is larger than the caches."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Parameter(numbers(200, 8)), nn.Parameter(numbers(4, 200, seed=1))

    def forward(self, x):
        return F.linear(F.layer_norm(F.linear(x, self.up).relu(), [200]), self.down)

    def calls(self):
        return [(numbers(12288, 8, seed=seed),) for seed in (2, 3)]


class Winograd(nn.Module):
    """A filter that is kept, and a large one that is transformed at each run."""

    def __init__(self):
        super().__init__()
        self.filter = nn.Parameter(numbers(32, 32, 3, 3))

    def forward(self, x, wide, large):
        return F.conv2d(x, self.filter, padding=1), F.conv2d(wide, large, padding=1)

    def calls(self):
        even = numbers(1, 32, 24, 24), numbers(1, 144, 16, 16), numbers(161, 144, 3, 3)
        uneven = [x.clone() for x in even]
        for x in uneven[:2]:
            x[0, 3, 5, 6] = math.inf  # Only the direct convolution keeps it to its neighbours.
        return [even, tuple(uneven), even]


class Attention(nn.Module):
    """Causal with grouped heads, and within the bounds that a mask sets."""

    def forward(self, query, key, value, mask):
        return [
            F.scaled_dot_product_attention(query, key, value, enable_gqa=True, **options)
            for options in ({"is_causal": True}, {"attn_mask": mask})
        ]

    def calls(self):
        positions = torch.arange(400)
        window = (positions[:350, None] - positions).abs() < 40
        keys = [numbers(2, 2, 400, 20, seed=seed) for seed in (1, 2)]
        return [(numbers(2, 4, 350, 20), *keys, window)]


class Products(nn.Module):
    """Each way to read a right operand, independent products of few rows, and a state."""

    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(numbers(n, 96, seed=n).bfloat16() for n in (70, 128))
        self.register_buffer("bytes", quantized_words(40, 3, 8, 1))
        self.register_buffer("nibbles", quantized_words(40, 3, 4, 2))
        self.register_buffer("total", torch.ones(96))

    def forward(self, x, deep, matrix):
        self.total += x[0]
        return {
            "merged": [F.linear(deep[:2], matrix[i : i + 64]) for i in (0, 64, 128)],
            "packed once": [F.linear(x.bfloat16(), weight).float() for weight in self.weights],
            "packed at each run": F.linear(deep, matrix).tanh(),
            "in place": deep[:9, :200] @ matrix[:, :1000],
            "transposed": (x @ x.T + 1).T.contiguous(),
            "int8": quantized_linear(x, self.bytes, 8),
            "int4": quantized_linear(x[:1], self.nibbles, 4),
            "state": self.total * 2,
        }

    def calls(self):
        others = numbers(50, 2200, seed=5) / 32, numbers(200, 2200, seed=6)
        return [(numbers(100, 96, seed=seed), *others) for seed in (3, 4)]


MODELS = {"bands": Bands, "winograd": Winograd, "attention": Attention, "products": Products}
