"""Writes random networks of real sizes, layer by layer, on plain and on awkward data."""

import math
import random
import re

import torch

from support.fuzzer.layers import LAYERS
from support.fuzzer.program import Inputs, Program, new_scope

# Enough for every blocking and threading threshold of the planner.
MAX_ELEMENTS = 200_000
# Leaves room for a sum over all elements, and for gradients, below the largest fp32.
MAX_VALUE = 1e28


class Network:
    """Lines that each make one variable `xN`. The helpers return text, for layers to build on."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.between = self.random.randint
        self.dtype = self.pick(*[torch.float32] * 5, torch.float64, torch.float64, torch.bfloat16)
        self.inputs, self.lines, self.precision = Inputs(), {}, "highest"
        longest = self.pick((300,), (40, 40), (40, 40), (40, 40), (20, 70), (8, 12, 12))
        shape = [self.between(1, 5), self.channels(), *(self.between(1, n) for n in longest)]
        if self.chance(0.08):  # A long batch of short rows.
            shape = [self.between(500, 20_000), self.between(1, 16), self.between(1, 8)]
        while math.prod(shape) > MAX_ELEMENTS // 2:
            dim = self.between(0, len(shape) - 1)
            shape[dim] = shape[dim] // 2 + 1 if shape[dim] > 2 else 1
        self.last = self.weights(*shape, **self.distribution())

    def pick(self, *options):
        return self.random.choice(options)

    def chance(self, probability):
        return self.random.random() < probability

    def seed(self):
        return self.random.randrange(10**6)

    def distribution(self):
        if self.chance(0.6):
            return {"scale": 1}
        return self.pick(
            {"scale": 1, "offset": 8 if self.dtype == torch.bfloat16 else self.pick(30, 1000)},
            {"scale": 0, "offset": self.pick(0.1, 3.3, -1234.567)},
            {"scale": self.pick(1e4, 1e12, 1e20)},
            {"scale": self.pick(1e-4, 1e-12, 1e-25)},
            {"scale": 1, "outlier": self.pick(1e4, -1e9)},
        )

    def add(self, layer):
        line = layer(self, list(self.inputs[self.last].shape))
        if line is None:
            return
        name = f"x{len(self.lines)}"
        line = re.sub(r"\by\b", name, re.sub(r"\bx\b", self.last, line))
        line = line if line.startswith(f"{name} =") else f"{name} = {line}"
        scope = new_scope() | self.inputs.named_in(line)
        try:
            exec(line, scope)
        except (RuntimeError, ValueError, IndexError, AssertionError):
            return  # Eager refuses it too.
        result = scope[name]
        sound = 0 < result.numel() <= MAX_ELEMENTS and result.abs().max() < MAX_VALUE
        if sound and 3 <= result.dim() <= 5:
            self.lines[name], self.inputs[name], self.last = line, result, name

    def weights(self, *shape, **distribution):
        options = {"scale": round(math.prod(shape[1:]) ** -0.5, 5)} | distribution
        if len(shape) in (2, 4, 5) and self.chance(0.3):
            options["channels_last"] = True
        text = ", ".join(f"{name}={value}" for name, value in options.items())
        return self.inputs.declare("w", f"normal({list(shape)}, {self.seed()}, {text})")

    def maybe(self, *shape):
        return self.weights(*shape, scale=1) if self.chance(0.7) else "None"

    def statistic(self, count):
        return self.inputs.declare("s", f"uniform([{count}], {self.seed()}) + 0.5")

    def mask(self, shape, share):
        return self.inputs.declare("m", f"uniform({shape}, {self.seed()}) < {share}")

    def channels(self):
        return self.pick(
            self.between(1, 8),
            self.between(1, 70),
            self.between(1, 300),
            self.pick(16, 32, 48, 64, 96, 128, 256),
        )

    def divisor(self, number):
        return self.pick(*(d for d in range(1, number + 1) if number % d == 0))

    def broadcastable(self, shape):
        return [size if self.chance(0.5) else 1 for size in shape]

    def indices(self, bound, *shape):
        """Data, an expanded operand, a constant, or a ramp."""

        def drawn(sizes):
            return self.inputs.declare("i", f"indices({sizes}, {bound}, {self.seed()})")

        return self.pick(
            drawn(shape),
            f"{drawn(self.broadcastable(shape))}.expand({shape})",
            f"torch.full({shape}, {self.between(0, bound - 1)}, device=x.device)",
            f"(torch.arange({shape[-1]}, device=x.device) % {bound}).expand({shape})",
        )

    def operand(self, shape):
        """An earlier variable, a constant, or an expanded operand."""
        earlier = [name for name in self.lines if list(self.inputs[name].shape) == shape]
        if earlier and self.chance(0.6):
            return self.pick(*earlier)
        if self.chance(0.15):
            return f"x.new_full({shape}, 0.75)"
        return f"{self.weights(*self.broadcastable(shape), scale=1)}.expand({shape})"

    def part(self, shape):
        """A subscript that keeps every dimension, and the shape that it selects."""
        texts, sizes = [], []
        for size in shape:
            start, step = self.between(0, size // 3), self.pick(1, 1, 1, 2, 3)
            stop = size - self.between(0, size // 3)
            whole = self.chance(0.5)
            texts.append(":" if whole else f"{start}:{stop}:{step}")
            sizes.append(size if whole else len(range(start, stop, step)))
        return f"[{', '.join(texts)}]", sizes


def generate(seed):
    network = Network(seed)
    length = network.between(2, 9)
    for _ in range(10 * length):
        if len(network.lines) < length:
            network.add(network.pick(*LAYERS))
    lines, trains = list(network.lines.values()), network.chance(0.6)
    return Program(lines, network.inputs, network.dtype, trains, network.precision)
