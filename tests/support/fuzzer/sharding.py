"""Shards a program's operands and variables at random, on eight devices."""

import dataclasses
import random
import re

import torch

import lazuli
from _lazuli.xla import pjrt

DEVICES = 8
MESHES = [((8,), "x"), ((2, 4), "xy"), ((2, 2, 2), "xyz")]
ORDERS = [None, None, (5, 0, 3, 6, 1, 4, 7, 2)]


def use_eight_devices():
    """Before XLA starts."""
    if pjrt.jax().config.jax_num_cpu_devices != DEVICES:
        pjrt.jax().config.update("jax_num_cpu_devices", DEVICES)


def shard(value, mesh, order, seed):
    if not torch.is_tensor(value) or value.device.type != "lazuli":
        return
    shape, names = MESHES[mesh]
    chance, spec = random.Random(seed), [[] for _ in range(value.dim())]
    for name in chance.sample(names, len(names)):
        if spec and chance.random() < 0.75:
            chance.choice(spec).append(name)
    lazuli.shard(value, lazuli.Mesh(shape, tuple(names), devices=ORDERS[order]), spec)


def with_shardings(program, seed):
    chance = random.Random(seed)
    usual, order = chance.randrange(len(MESHES)), chance.randrange(len(ORDERS))

    def maybe(name, share):
        mesh = usual if chance.random() < 0.9 else chance.randrange(len(MESHES))
        return [f"shard({name}, {mesh}, {order}, {chance.randrange(999)})"] * (
            chance.random() < share
        )

    lines = [line for name in program.operands for line in maybe(name, 0.7)]
    for line in program.lines:
        made = re.match(r"(\w+) = ", line)
        lines += [line, *(maybe(made[1], 0.3) if made else ())]
    return dataclasses.replace(program, lines=lines)
