"""Exports a function, and compares the result with eager."""

import torch
from torch.utils._pytree import tree_leaves

from _lazuli.export.program import export
from support.compare import assert_same


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def traced(function, inputs, shapes=None):
    return torch.export.export(Calls(function), tuple(inputs), dynamic_shapes=shapes and [shapes])


def loaded(function, inputs, shapes=None):
    return export(traced(function, inputs, shapes)).load()


@torch.no_grad()
def check_exported(function, *calls, shapes=None):
    """Exports with the inputs of the first call, and makes each call."""
    run = loaded(function, calls[0], shapes)
    for inputs in calls:
        assert_same(run(inputs), list(map(torch.as_tensor, tree_leaves(function(*inputs)))))
