"""PyTorch/XLA's loader moves the tensors in a batch of any structure."""

import collections
import dataclasses
import types

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from _lazuli.compat.parallel_loader import MpDeviceLoader


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: torch.Tensor


class Named(dict):
    def __init__(self, name, x):
        super().__init__(x=x)
        self.name = name


def in_a_cycle(x):
    batch = {"x": x}
    batch["self"] = batch
    return batch


BY_KEY = {
    "defaultdict": lambda x: collections.defaultdict(list, x=x),
    "OrderedDict": lambda x: collections.OrderedDict(x=x),
    "UserDict": lambda x: collections.UserDict(x=x),
    "ChainMap": lambda x: collections.ChainMap({}, {"x": x}),
    "read-only": lambda x: types.MappingProxyType({"x": x}),
    "own constructor": lambda x: Named("name", x),
    "cycle": in_a_cycle,
}
BATCHES = {
    **{name: (make, lambda batch: batch["x"]) for name, make in BY_KEY.items()},
    "dataclass": (Frozen, lambda batch: batch.x),
    "object": (lambda x: types.SimpleNamespace(parts=[x]), lambda batch: batch.parts[0]),
    "deque": (lambda x: collections.deque([x]), lambda batch: batch[0]),
    "set": (lambda x: {x}, lambda batch: next(iter(batch))),
    "packed": (lambda x: pack_sequence([x]), lambda batch: batch.data),
}


@pytest.mark.parametrize("name", BATCHES)
def test_a_batch_keeps_its_type_and_the_original_stays(name):
    make, tensor_in = BATCHES[name]
    batch = make(torch.arange(3.0))
    (moved,) = MpDeviceLoader([batch], "lazuli")
    assert type(moved) is type(batch) and tensor_in(batch).is_cpu
    assert (tensor_in(moved).device.type, tensor_in(moved).tolist()) == ("lazuli", [0, 1, 2])


def test_an_iterator_has_a_length():
    batches = iter(MpDeviceLoader([1, 2], "lazuli"))
    assert (len(batches), next(batches), list(batches)) == (2, 1, [2])
