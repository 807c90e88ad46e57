"""The stand-in for `torch_xla.stablehlo` takes and returns what the model does."""

import collections

import pytest
import torch
from torch.utils._pytree import tree_map_only, tree_structure

from _lazuli.compat.stablehlo import exported_program_to_stablehlo

Pair = collections.namedtuple("Pair", ["left", "right"])
A, B = torch.arange(3.0), torch.tensor([5.0, 7.0, 2.0])


class Nested(torch.nn.Module):
    def forward(self, named, pair, factor, first=None, second=None):
        difference = (named["a"] - 2 * named["b"]) * factor + first - 3 * second
        return {"z": [difference, None], "a": (Pair(pair.right, 3),), "rows": first.shape[0]}


@pytest.fixture(scope="module", params=[None, {0: torch.export.Dim.DYNAMIC}])
def program(request):
    a, b, left, right, first, second = (torch.ones(3) for _ in range(6))
    shapes = torch.export.ShapesCollection()
    for tensor in (a, b, first, second):
        shapes[tensor] = request.param
    args, kwargs = ({"a": a, "b": b}, Pair(left, right), 2), {"second": second, "first": first}
    exported = torch.export.export(Nested(), args, kwargs, dynamic_shapes=shapes)
    return exported_program_to_stablehlo(exported)


def test_arguments_go_by_name_and_results_keep_their_structure(program):
    args, kwargs = ({"b": B, "a": A},), {"first": A, "factor": 2, "second": B, "pair": Pair(A, B)}
    actual, wanted = program(*args, **kwargs), Nested()(*args, **kwargs)
    assert tree_structure(actual) == tree_structure(wanted)
    listed = tree_map_only(torch.Tensor, torch.Tensor.tolist, (actual, wanted))
    assert listed[0] == listed[1]


def test_arguments_that_the_program_cannot_honour_are_refused(program):
    named, pair = {"a": A, "b": B}, Pair(A, B)
    with pytest.raises(ValueError, match=r"factor.*exported as 2, not 3"):
        program(named, pair, 3, first=A, second=B)
    with pytest.raises(TypeError, match="takes"):
        program(named | {"c": A}, pair, 2, first=A, second=B)
    with pytest.raises(TypeError, match="by position"):
        program(named, pair, 2, A, B)
