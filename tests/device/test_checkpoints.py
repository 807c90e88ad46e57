"""What the first release saved with torch.save still opens, whole."""

import pytest
import torch

from support.compare import ROOT, assert_same


@pytest.mark.parametrize("place", [None, "cpu"])
def test_a_checkpoint_of_the_first_release_opens(place):
    saved = torch.load(ROOT / "tests/device/checkpoint_1/tensors.pt", map_location=place)
    weight = torch.arange(12.0).view(3, 4) * 2
    wanted = {"weight": weight, "column": weight[:, 1], "half": weight.bfloat16()}
    assert_same(saved, wanted | {"ids": torch.arange(3)}, 0)
    assert {tensor.device.type for tensor in saved.values()} == {place or "lazuli"}
    assert isinstance(saved["weight"], torch.nn.Parameter)
    saved["column"].zero_()
    assert saved["weight"][:, 1].tolist() == [0, 0, 0]
