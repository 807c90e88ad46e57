"""Exported programs, run by a process that imports only JAX."""

import numpy as np
import pytest
import torch
import transformers as hf
from torch import nn
from torch.export import Dim, export

import lazuli
from _lazuli.bench.workloads import resnet18_config, with_running_stats
from support.compare import ROOT, assert_same, printed

LOADER = """
import runpy, sys
sys.modules["torch"] = sys.modules["lazuli"] = sys.modules["_lazuli"] = None
runpy.run_path("examples/run_exported.py", run_name="__main__")
"""


def run_with_jax(folder, inputs, scratch):
    np.savez(scratch / "in.npz", **{name: tensor.numpy() for name, tensor in inputs.items()})
    printed("-c", LOADER, folder, scratch / "in.npz", scratch / "out.npz")
    return [torch.from_numpy(array) for array in np.load(scratch / "out.npz").values()]


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.arange(6.0).view(3, 2).T.bfloat16())
        self.unused = nn.Buffer(torch.ones(2), persistent=False)

    def forward(self, x, ignored, index):
        y = (x @ self.weight.float()).erf() * torch.tensor([1.0, 2.0, 3.0])
        y[0] += 1
        return y.T, x, y[index] > 1, x[:0], index.sum() + 2**40


def mixed():
    inputs = {"x": torch.arange(8.0).view(2, 4).T / 9, "ignored": torch.ones(1)}
    return Mixed(), inputs | {"index": torch.tensor([3, 0])}


def resnet18():
    model = with_running_stats(hf.ResNetForImageClassification(resnet18_config()))
    return model, {"pixel_values": torch.randn(1, 3, 224, 224)}


def bert():
    mask = (torch.arange(32) < torch.tensor([[32], [20]])).long()
    inputs = {"input_ids": torch.randint(1000, (2, 32)), "attention_mask": mask}
    return hf.BertModel(hf.BertConfig()), inputs


@pytest.mark.parametrize("make", [mixed, resnet18, bert])
@torch.no_grad()
def test_an_exported_model_matches_eager(make, tmp_path):
    model, inputs = make()
    lazuli.export_stablehlo(export(model.eval(), (), inputs), tmp_path / "new" / "model")
    assert_same(run_with_jax(tmp_path / "new" / "model", inputs, tmp_path), model(**inputs))


def test_an_export_in_format_1_still_runs(tmp_path):
    model, inputs = mixed()
    assert_same(run_with_jax(ROOT / "tests/xla/format_1", inputs, tmp_path), model(**inputs))


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    ("function", "shapes", "cause"),
    [
        (lambda x: x.sort().values, None, "sort"),
        (lambda x: x + torch.rand(4), None, "rand"),
        (lambda x: x.nonzero(), None, "nonzero"),
        (lambda x: x.add_(1), None, "writes to x"),
        (lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), None, "cond"),
        (lambda x: x + 1, ({0: Dim("n")},), "dynamic"),
    ],
)
def test_what_cannot_be_exported_is_refused_by_name(function, shapes, cause, tmp_path):
    program = export(Calls(function), (torch.ones(4),), dynamic_shapes=shapes)
    with pytest.raises(ValueError, match=f"cannot export.*{cause}"):
        lazuli.export_stablehlo(program, tmp_path)
    assert list(tmp_path.iterdir()) == []
