"""Packages that take every size of a range."""

import itertools
import random
import subprocess

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.export import Dim

import lazuli
import lazuli_runtime
from support import fuzzer, packages
from support.compare import ROOT, assert_same

pytestmark = pytest.mark.usefixtures("without_gradients")


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        sizes = {"hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 96}
        self.bert = hf.BertModel(hf.BertConfig(vocab_size=99, num_hidden_layers=2, **sizes)).eval()

    def forward(self, ids, mask):
        states = self.bert(ids, mask).last_hidden_state
        return states, (states * mask[..., None]).sum(1)


def sentences(batch, length):
    return torch.randint(99, (batch, length)), torch.arange(length) <= torch.randint(
        length, (batch, 1)
    )


@pytest.mark.parametrize("exported", [False, True])
def test_an_encoder_takes_any_batch_and_length(exported, packaged, path):
    model, example = Encoder(), sentences(2, 16)
    shapes = [{0: Dim("batch", min=1, max=4), 1: Dim("length", min=1, max=140)}] * 2
    source = torch.export.export(model, example, dynamic_shapes=shapes) if exported else model
    loaded = packaged(source, example, dynamic_shapes=None if exported else shapes)
    assert loaded.ranges == (dict.fromkeys(("ids", "mask"), (range(1, 5), range(1, 141))),)
    assert loaded.signatures[0].outputs[0].shape == (2, 16, 64)
    assert "any of 560 shapes: (ids: int64[batch, length]" in lazuli_runtime.inspect(path)
    chosen = random.Random(0).sample(list(itertools.product(range(1, 5), range(1, 141))), 60)
    for shape in [(1, 1), (4, 140), (1, 128), (4, 1), *chosen]:
        loaded.threads = 1 + sum(shape) % 3
        inputs = sentences(*shape)
        assert_same(loaded(*inputs), model(*inputs))
    for wrong in (sentences(5, 3), sentences(1, 141), (sentences(2, 3)[0], sentences(2, 4)[1])):
        with pytest.raises(ValueError, match=r"(?s)not compiled for.*1 to 4.*1 to 140"):
            loaded(*wrong)


def test_each_weight_has_one_layout_for_all_shapes(path):
    model = nn.Sequential(nn.Linear(512, 1024), nn.ReLU(), nn.Linear(1024, 512))
    lazuli.package(model, [(torch.ones(1, 512),)], path, dynamic_shapes=[{0: Dim("n", max=700)}])
    assert path.stat().st_size < 1.05 * sum(p.nbytes for p in model.parameters())


def test_python_may_decide_by_the_sizes(packaged):
    def function(x, y):
        total = x.sum(0) / x.shape[0] ** 0.5 if x.shape[0] % 3 else x[-2:].amax(0)
        for row in y:  # It needs their number.
            total = total * row
        return total.squeeze(), F.pad(x, (0, 0, 0, -len(x) % 4)), torch.arange(x.shape[0])[1::2]

    shapes = {
        "x": {0: Dim("n", min=1, max=13), -1: Dim.DYNAMIC(min=1, max=3)},
        "y": [Dim("k", max=3), 1],
    }
    loaded = packaged(function, (torch.ones(4, 2), torch.ones(2, 1)), dynamic_shapes=shapes)
    for n, width, k in itertools.product(range(1, 14), range(1, 4), range(4)):
        x, y = torch.randn(n, width), torch.randn(k, 1)
        assert_same(loaded(x, y), function(x, y))


def test_images_in_steps_and_derived_sizes(packaged):
    torch.manual_seed(0)
    net = nn.Sequential(
        nn.Conv2d(3, 32, 3, 2, 1), nn.ReLU(), nn.Conv2d(32, 32, 3, padding=1), nn.MaxPool2d(2)
    )

    def function(inputs):
        y = F.interpolate(net(inputs["image"]), scale_factor=1.5, mode="bilinear")
        return y.mean((2, 3)), y.flatten(2).softmax(-1), inputs["edges"].diff()

    def inputs(rows, columns):
        return {"image": torch.randn(1, 3, 8 * rows, columns), "edges": torch.randn(rows + 1)}

    rows = Dim("rows", min=1, max=6)
    shapes = [{"image": {2: 8 * rows, 3: Dim("width", min=4, max=24)}, "edges": {0: rows + 1}}]
    loaded = packaged(function, (inputs(2, 9),), dynamic_shapes=shapes)
    assert loaded.ranges[0]["inputs.image"][2] == range(8, 49, 8)
    for each in itertools.starmap(inputs, itertools.product((1, 2, 3, 6), (4, 5, 7, 13, 24))):
        assert_same(loaded(each), function(each))
    with pytest.raises(ValueError, match="8 to 48 by 8"):
        loaded(inputs(2, 9) | {"image": torch.ones(1, 3, 17, 9)})


def test_shapes_for_which_the_model_raises_are_refused(packaged, caplog):
    def function(x):
        return x[3:].unflatten(0, (-1, 2)).amax(0)

    loaded = packaged(function, (torch.ones(7),), dynamic_shapes=[{0: Dim("n", max=12)}])
    assert "for which the model raises" in caplog.text
    assert loaded.ranges == ({"x": (range(5, 12),)},)
    for x in map(torch.randn, range(13)):
        if len(x) in (5, 7, 9, 11):
            assert_same(loaded(x), function(x))
            continue
        with pytest.raises(ValueError, match="not compiled for"):
            loaded(x)


def test_a_dim_starts_at_zero_unless_it_is_told_otherwise(packaged):
    torch.manual_seed(0)
    convolve = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.AdaptiveAvgPool2d(2)).eval()
    attend, recur = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), nn.GRU(8, 8)

    def function(x):
        rows = convolve(x).flatten(2).transpose(1, 2)
        return attend(rows).softmax(-1).sort(), recur(rows.transpose(0, 1)), rows.sum(0)

    loaded = packaged(function, (torch.ones(2, 3, 9, 9),), dynamic_shapes=[{0: Dim("n", max=3)}])
    for x in (torch.randn(n, 3, 9, 9) for n in range(4)):
        assert_same(loaded(x), function(x))


def test_a_saved_program_with_nested_arguments(packaged, tmp_path):
    class Scores(nn.Module):
        def forward(self, pair, scale, bias):
            return pair["a"] @ pair["b"].T * scale + bias

    a, b = Dim("a", min=2, max=5), Dim("b", min=3, max=9)
    pair, bias = {"a": torch.ones(3, 4), "b": torch.ones(6, 4)}, torch.ones(6)
    shapes = {"pair": {"a": {0: a}, "b": {0: b}}, "scale": None, "bias": {0: b}}
    program = torch.export.export(Scores(), (pair, 2, bias), dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "scores.pt2")
    example = (dict(reversed(pair.items())), 2, bias)
    loaded = packaged(torch.export.load(tmp_path / "scores.pt2"), example)
    pair, bias = {"a": torch.randn(5, 4), "b": torch.randn(9, 4)}, torch.randn(9)
    assert_same(loaded(pair, 2, bias=bias), Scores()(pair, 2, bias=bias))


def test_each_example_keeps_its_signature(packaged):
    examples = [(torch.ones(3, 2),), (torch.ones(5, 2),), (torch.ones(4, 7),)]
    loaded = packaged(torch.cos, *examples, dynamic_shapes=[{0: Dim("n", max=6)}])
    assert [each.inputs[0].shape for each in loaded.signatures] == [(3, 2), (5, 2), (4, 7)]
    for x in (torch.randn(6, 2), torch.randn(0, 7), torch.randn(5, 2)):
        assert_same(loaded(x), x.cos())


def test_an_unbounded_dim_keeps_the_examples_shapes_and_says_so(packaged, caplog):
    model, x = nn.Linear(4, 4), torch.ones(3, 4)
    program = torch.export.export(model, (x,), dynamic_shapes=[{0: Dim("rows")}])
    loaded = packaged(program, (x,))
    assert "only its examples' shapes, since rows has no bound" in caplog.text
    with pytest.raises(ValueError, match="not compiled for"):
        loaded(x[:2])
    loaded = packaged(program, (x,), dynamic_shapes=[{0: Dim("rows", max=9)}])
    assert_same(loaded(x[:2]), model(x[:2]))


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (
            [{0: Dim("a", max=300), 1: Dim("b", max=300)}],
            r"90,601 shapes.*limit is 65,536.*multiples",
        ),
        ([{0: Dim("a")}], "give its Dim a max"),
        ([{0: Dim.AUTO}], r"x.shape\[0\], which has no bound"),
        ([{0: Dim("a", max=2)}], "is 3, which is outside the Dim 'a', from 0 to 2"),
        ([{0: Dim("a", max=9), 1: Dim("a", max=9)}], "does not fit the Dim 'a'"),
        ([{2: Dim("a", max=9)}], "which has 2 dimensions"),
        ({"y": None}, "whose parts are 'x'"),
        ([[4, None]], "has 4 for x.shape"),
    ],
)
def test_bad_dynamic_shapes_are_refused_before_the_model_runs(shapes, message, packaged):
    with pytest.raises(ValueError, match=message):
        packaged(lambda x: pytest.fail("it ran"), (torch.ones(3, 4),), dynamic_shapes=shapes)


def test_a_model_that_needs_each_size_as_a_number_is_refused_early(packaged):
    with pytest.raises(ValueError, match=r"needs each size as a number, as at .*test_sizes.py"):
        packaged(
            lambda x: x * int(x.shape[0]),
            (torch.ones(3),),
            dynamic_shapes=[{0: Dim("n", max=5000)}],
        )


def test_long_packaging_shows_its_progress(packaged, monkeypatch, capsys):
    monkeypatch.setattr("_lazuli.packages.progress._QUIET_SECONDS", 0)
    packaged(torch.cos, (torch.ones(3),), dynamic_shapes=[{0: Dim("n", min=1, max=70)}])
    assert "lazuli: planning" in capsys.readouterr().err


def test_a_c_program_finds_the_ranges_and_the_outputs_shapes(tmp_path, path):
    shapes = [{0: 2 * Dim("pairs", min=1, max=5)}]
    lazuli.package(lambda x: x.view(-1, 2).sum(1), [(torch.ones(4),)], path, dynamic_shapes=shapes)
    program = tmp_path / "every_size"
    packages.compile_c(ROOT / "tests/support/every_size.c", program, lazuli_runtime.prefix())
    lines = subprocess.check_output([program, path], text=True).splitlines()
    assert lines[:3] == ["pairs from 2 to 10 by 2", "2: 1", "4: 1 5"]
    assert lines[5:] == [
        "10: 1 5 9 13 17",
        "the package was not compiled for (float32[12]). It takes:",
        "  (x: float32[2*pairs]) with pairs from 1 to 5",
    ]


def test_the_fuzzers_networks_with_a_dynamic_size():
    assert fuzzer.reports("network", range(12), "sized") == []


def test_any_size_runs_on_arm(path):
    model, shapes = (
        Encoder(),
        [{0: Dim("batch", min=1, max=2), 1: Dim("length", min=2, max=130)}] * 2,
    )
    examples = [sentences(2, 130), sentences(1, 3), sentences(2, 37)]
    lazuli.package(model, examples, path, dynamic_shapes=shapes, targets="aarch64")
    for number, inputs in enumerate(examples):
        (results,) = packages.emulated(path, *inputs, signature=number).calls
        assert_same(list(results.values()), list(model(*inputs)))
