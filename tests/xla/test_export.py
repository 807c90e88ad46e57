"""Exported programs, run by a process that imports only JAX."""

import json

import numpy as np
import pytest
import torch
import transformers as hf
from torch import nn
from torch.export import Dim, export
from torch.nn.attention import SDPBackend, sdpa_kernel

import lazuli
from _lazuli.bench.workloads import resnet18_config, with_running_stats
from support.compare import ROOT, assert_same, printed, run_command
from support.exporting import Calls, check_exported, loaded

LOADER = """
import runpy, sys
sys.modules["torch"] = sys.modules["lazuli"] = sys.modules["_lazuli"] = None
runpy.run_path("examples/run_exported.py", run_name="__main__")
"""


def loader_command(folder, inputs, scratch):
    np.savez(scratch / "in.npz", **{name: tensor.numpy() for name, tensor in inputs.items()})
    return "-c", LOADER, folder, scratch / "in.npz", scratch / "out.npz"


def run_with_jax(folder, inputs, scratch):
    printed(*loader_command(folder, inputs, scratch))
    return [torch.from_numpy(array) for array in np.load(scratch / "out.npz").values()]


@pytest.mark.parametrize("steps", [37, 99])
def test_evenly_spaced_integers_are_eagers(steps):
    def spaced(x):
        return [x + torch.linspace(0, end, steps, dtype=x.dtype) for end in range(100, 5000, 211)]

    check_exported(spaced, (torch.zeros(steps).long(),))


def test_a_call_that_is_declined_for_its_numbers_still_loads(caplog):
    def attend(q):
        return nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True, scale=-1.0)

    q = torch.randn(1, 2, 4, 8)
    run = loaded(attend, (q,))
    assert "only ATen can run with these arguments" in caplog.text
    with sdpa_kernel(SDPBackend.MATH):  # The CPU's fused kernel scales its mask too, into NaN.
        assert_same(run((q,)), [attend(q)])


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


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_text())


class Growing(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.arange(6.0).view(2, 3).bfloat16())

    def forward(self, x, pairs):
        y = (x @ self.weight.float()).erf() + pairs.view(-1, 2).sum(1, keepdim=True)
        return torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,)), pairs[1:]


def growing(rows):
    return {"x": torch.linspace(-1, 1, 2 * rows).view(rows, 2), "pairs": torch.arange(2 * rows)}


def export_growing(folder):
    rows = Dim("rows", min=1, max=8)
    program = export(Growing(), (), growing(3), dynamic_shapes=({0: rows}, {0: 2 * rows}))
    lazuli.export_stablehlo(program, folder)


def test_dynamic_sizes_are_written_in_format_2(tmp_path):
    export_growing(tmp_path / "model")
    manifest = manifest_of(tmp_path / "model")
    assert manifest["format_version"] == 2
    assert manifest["sizes"] == [{"name": "rows", "min": 1, "max": 8}]
    assert [entry["shape"] for entry in manifest["inputs"]] == [["rows", 2], ["2*rows"]]
    assert_same(run_with_jax(tmp_path / "model", growing(8), tmp_path), Growing()(**growing(8)))


def test_an_export_in_format_2_still_runs_and_checks_its_sizes(tmp_path):
    folder = ROOT / "tests/xla/format_2"
    assert_same(run_with_jax(folder, growing(5), tmp_path), Growing()(**growing(5)))
    failed = run_command(*loader_command(folder, growing(9), tmp_path))
    assert "the program needs rows <= 8, but rows = 9" in failed.stderr


def export_lookup(folder, rows):
    program = export(lookup(), (torch.tensor([2, 0]),), dynamic_shapes=[{0: rows}])
    lazuli.export_stablehlo(program, folder)


def lookup():
    return nn.Embedding.from_pretrained(torch.arange(6.0).view(3, 2))


def check_lookup(folder, scratch):
    good, bad = torch.tensor([1, 2]), torch.tensor([1, 3])
    assert manifest_of(folder)["format_version"] == 3
    assert_same(run_with_jax(folder, {"input": good}, scratch), [lookup()(good)])
    failed = run_command(*loader_command(folder, {"input": bad}, scratch))
    assert "IndexError: an index is out of range, in embedding" in failed.stderr


def test_checks_on_data_are_written_in_format_3(tmp_path):
    export_lookup(tmp_path / "model", None)
    check_lookup(tmp_path / "model", tmp_path)


def test_an_export_in_format_3_still_runs_and_checks_its_data(tmp_path):
    check_lookup(ROOT / "tests/xla/format_3", tmp_path)


@pytest.mark.long
def test_control_flow_on_fixed_sizes_is_written_in_format_1(tmp_path):
    lazuli.export_stablehlo(export(Growing(), (), growing(3)), tmp_path / "model")
    assert manifest_of(tmp_path / "model")["format_version"] == 1
    assert_same(run_with_jax(tmp_path / "model", growing(3), tmp_path), Growing()(**growing(3)))


def drop_in_a_branch(x):
    return torch.cond(x.sum() > 0, nn.functional.dropout, torch.cos, (x,))


def grow_under_a_view(x):
    y = x + 1
    view = y[:2]
    y.resize_(9).fill_(2)
    return view


@pytest.mark.parametrize(
    ("function", "shapes", "cause"),
    [
        (lambda x: x + torch.rand(4), None, "rand.*draws random numbers"),
        (lambda x: nn.functional.dropout(x), None, "dropout.*draws random numbers"),
        (lambda x: torch.native_dropout(x, 0.5, True), {0: Dim("n")}, "dropout.*draws"),
        (drop_in_a_branch, None, "dropout.*draws random numbers"),
        (lambda x: x.nonzero(), None, "nonzero.*size depends on the data"),
        (lambda x: x[x > 0], {0: Dim("n")}, "index.*size depends on the data"),
        (lambda x: x.add_(1), None, "writes to"),
        (lambda x: x.add_(1), {0: Dim("n")}, "writes to"),
        (lambda x: x.resize_(2), None, "resize_.*writes to"),
        (grow_under_a_view, None, "resize_.*other views"),
        (lambda x: x.diag().det(), None, "det"),
        (lambda x: torch.fft.rfft(x).abs(), {0: Dim.DYNAMIC}, "fft.*length is dynamic"),
        (lambda x: x.new_ones(torch.sym_int(x.shape[0] ** 0.5)), {0: Dim.DYNAMIC}, "floats round"),
    ],
)
def test_what_cannot_be_exported_is_refused_by_name(function, shapes, cause, tmp_path):
    program = export(Calls(function), (torch.ones(4),), dynamic_shapes=shapes and [(shapes,)])
    with pytest.raises(ValueError, match=f"cannot export.*{cause}"):
        lazuli.export_stablehlo(program, tmp_path)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("function", "cause"),
    [(torch.sin, None), (lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), "cond")],
)
def test_fixed_sizes_take_the_symbolic_writer_only_with_a_warning(function, cause, caplog):
    check_exported(function, [torch.ones(4)])
    warnings = [record.getMessage() for record in caplog.records if record.name == "lazuli"]
    assert ["symbolic writer" in text and cause in text for text in warnings] == [True] * bool(
        cause
    )
