"""Gathers, scatters and convolutions whose sizes a mesh divides, so that XLA may split them."""

import random

import torch

from support.fuzzer.program import Inputs, Program


def generate(seed):
    chance, inputs = random.Random(seed), Inputs()

    def size():
        return chance.choice([8, 8, 16, 24, 3])

    def weight(*shape):
        return inputs.declare("w", f"normal({list(shape)}, {chance.randrange(999)})")

    def indices(limit, *shape):
        return inputs.declare("i", f"indices({list(shape)}, {limit}, {chance.randrange(999)})")

    shape = [size() for _ in range(3)]
    dim, count, groups = chance.randrange(3), size(), chance.choice([1, 2, 8])
    picked = [count if i == dim else each for i, each in enumerate(shape)]
    x, rows, places = weight(*shape), indices(shape[dim], count), indices(shape[dim], *picked)
    pair = f"{indices(shape[1], count, 8)}, {indices(shape[2], count, 8)}"
    images, filters = weight(size(), 8, 8, 9), weight(16, 8 // groups, 3, 3)
    convolutions = [
        f"F.conv2d({images}, {filters}, None, {chance.choice([1, 2])}, 1, 1, {groups})",
        f"F.conv_transpose2d({weight(size(), 16, 8, 3)}, {filters}, None, 2, groups={groups})",
    ]
    line = chance.choice(
        [
            f"{x}.index_select({dim}, {rows})",
            f"{x}.index_add({dim}, {rows}, {weight(*picked)})",
            f"{x}.gather({dim}, {places})",
            f"{x}.scatter_add({dim}, {places}, {weight(*picked)})",
            f"{x}[:, {pair}]",
            f"F.embedding({indices(shape[0], count, 8)}, {weight(*shape[:2])})",
            f"{x}.sort({dim}).values.cumsum({chance.randrange(3)})",
            f"F.max_pool2d({images}, 3, 2)",
            *convolutions,
            convolutions[0],
        ]
    )
    return Program([f"x0 = {line}", "x1 = x0.tanh()"], inputs, torch.float32, True)
