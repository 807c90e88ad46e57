"""`lazuli.quantize` with calibration: what it does to convolutions, and their files."""

import copy
import pathlib
import pickle

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from torch import nn

import lazuli
from _lazuli.quantization.convolution import OPERATOR
from _lazuli.quantization.layers import QuantizedLayer
from _lazuli.quantization.matrix import checksum
from support.compare import assert_same, compile_with_lazuli, count
from support.fuzzer.data import normal, random_filter
from support.quantized import error_of

HERE = pathlib.Path(__file__).parent
QUANTIZED = ["0", "3", "5", "7"]


def build():
    return nn.Sequential(
        *(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 16, 3, 2, 1, groups=16, bias=False), nn.Hardswish()),
        *(nn.Conv2d(16, 48, 1), nn.ReLU6(), nn.Conv2d(48, 16, 3, padding="same", groups=2)),
        *(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(64, 10)),
    ).eval()


def images(seed, count=2):
    return normal((count, 3, 12, 10), seed)


def calibrated(model=None, **options):
    return lazuli.quantize(model or build(), calibration=map(images, range(4)), **options)


def quantized_names(model):
    layers = model.named_modules()
    return [n for n, m in layers if isinstance(m, QuantizedLayer) and hasattr(m, "kernel_size")]


@torch.no_grad()
def test_it_stays_near_the_floats_and_says_what_it_did(caplog):
    floats = build().train()
    model = calibrated(copy.deepcopy(floats))
    assert model.training and model[1].training and model[1].num_batches_tracked == 0
    assert quantized_names(model) == QUANTIZED and isinstance(model[10], QuantizedLayer)
    assert "of 4 convolutions in int8, these lose most" in caplog.text
    assert 0 < error_of(model.eval()(images(9)), floats.eval()(images(9))) < 0.02
    for name in QUANTIZED:
        assert error_of(*(m.get_submodule(name).weight for m in (model, floats))) < 0.03
    assert quantized_names(lazuli.quantize(build())) == []
    assert quantized_names(calibrated(skip="5")) == ["0", "3", "7"]


@torch.no_grad()
def test_the_taps_of_a_channel_keep_their_sum():
    floats = nn.Conv2d(3, 16, 7)
    layer = lazuli.quantize(copy.deepcopy(floats), calibration=[images(0)])
    errors = layer.weight - floats.weight
    # Rounded one by one, 49 errors would add up to seven times one.
    assert errors.sum((2, 3)).std() < 2 * errors.std()


@torch.no_grad()
def test_each_channels_mean_is_kept():
    floats, x = nn.Conv1d(64, 8, 3), torch.rand(4, 64, 50) + 3
    layer = lazuli.quantize(copy.deepcopy(floats), calibration=[x])
    errors = layer(x) - floats(x)
    assert errors.mean((0, 2)).abs().max() < errors.std() / 100


@pytest.mark.parametrize(
    "make",
    [
        lambda: (nn.Conv1d(9, 8, 4, padding="same", dilation=3), (9, 20)),
        lambda: (nn.Conv2d(8, 8, 3, padding=(1, 2), padding_mode="reflect"), (2, 8, 6, 6)),
        lambda: (
            nn.Conv3d(8, 8, 2, padding=1, padding_mode="circular").bfloat16(),
            (1, 8, 4, 4, 4),
        ),
    ],
)
@torch.no_grad()
def test_ranks_paddings_and_kinds_of_batch(make):
    floats, shape = make()
    x = torch.randn(shape, dtype=floats.weight.dtype)
    layer = lazuli.quantize(copy.deepcopy(floats), calibration=[x, (x,), {"input": x}])
    assert 0 < error_of(layer(x), floats(x)) < 0.03
    assert error_of(copy.deepcopy(layer).to("lazuli")(x.to("lazuli")), layer(x)) < 0.005
    with pytest.raises(RuntimeError, match=r"channels cannot take a tensor of \[3\]"):
        layer(torch.ones(3))


def test_layers_that_would_be_wrong_stay(caplog):
    class Standardized(nn.Conv1d):
        def _conv_forward(self, input, weight, bias):
            return super()._conv_forward(input, weight / weight.std(), bias)

    class Model(nn.ModuleDict):
        def forward(self, x):
            return self["own"](x), self["deaf"](x), self["good"](x), self["thin"](x)

    model = Model({name: nn.Conv1d(8, 8, 1) for name in ("deaf", "good", "unused")})
    model["own"], model["thin"] = Standardized(8, 8, 1), nn.Conv1d(8, 8, 1, groups=2)
    # It reads only the difference of two channels, which is smaller than a step.
    model["deaf"].weight.data = torch.tensor([1.0, -1, 0, 0, 0, 0, 0, 0]).repeat(8, 1)[..., None]
    x = torch.randn(2, 1, 99) + torch.randn(2, 8, 99) / 500
    assert quantized_names(lazuli.quantize(model, calibration=[x])) == ["good"]
    for line in ("own in floats: a forward", "deaf in floats: it would lose", "does not call it"):
        assert line in caplog.text
    assert "thin in floats: so few channels" in caplog.text


def test_bad_calibration_changes_nothing():
    model = build()
    for error, message, batches in (
        (TypeError, "not a Tensor: put it in a list", images(0)),
        (ValueError, "no batch", []),
        (TypeError, "not a str", ["cat.png"]),
        (RuntimeError, "calling the model with batch 1", [images(0), images(0)[:, :2]]),
        (ValueError, "cannot calibrate 0, whose input holds NaN", [images(0) * torch.nan]),
    ):
        with pytest.raises(error, match=message):
            lazuli.quantize(model, calibration=batches)
    assert not any(isinstance(m, QuantizedLayer) or m._forward_hooks for m in model.modules())


@torch.no_grad()
def test_it_runs_wherever_a_model_can(configure, tmp_path):
    floats, x = build(), images(9)
    model, later = calibrated(copy.deepcopy(floats)), calibrated(floats.to("lazuli"))
    moved, wanted = copy.deepcopy(model).to("lazuli"), model(x)
    captured = lazuli.capture(moved)
    lazuli.package(model, [(x,)], tmp_path / "model.lazuli")
    results = [captured(x.to("lazuli")) for _ in range(4)]
    results += [compile_with_lazuli(model, fullgraph=True)(x), later(x.to("lazuli"))]
    results.append(lazuli.load(tmp_path / "model.lazuli")(x))
    lazuli.sync()
    assert count("captured_calls") >= 2
    configure(backend="xla")
    for got in [*results, moved(x.to("lazuli"))]:
        assert error_of(got, wanted) < 0.01  # A last bit may round an input the other way.


def test_derivatives_pass_straight_through():
    x = torch.randn(2, 8, 6)
    layer = lazuli.quantize(nn.Conv1d(8, 8, 3, 2), calibration=[x])

    def floats(x):
        return nn.functional.conv1d(x, layer.weight, layer.bias, 2)

    for derive in (
        lambda f: torch.autograd.grad(f(x.requires_grad_()).sum(), (x, layer.bias)),
        lambda f: torch.func.jvp(f, (x,), (x,))[1],
        lambda f: torch.func.vmap(torch.func.grad(lambda x: f(x).sum()))(x),
    ):
        assert_same(derive(layer), derive(floats))
    options = [2], [0], [1], 1, 0, 1
    torch.library.opcheck(OPERATOR, (x, *random_filter(8, 3, 1, (3,), 1), *options))


@torch.no_grad()
def test_a_written_filter_becomes_float():
    model = calibrated()
    model[5].weight.zero_()
    assert type(model[5]) is nn.Conv2d and not model[5].weight.any()


@torch.no_grad()
def test_the_state_loads_by_the_recipe_of_any_quantized_model(tmp_path):
    model, x = calibrated(), images(9)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    state = load_file(tmp_path / "model.safetensors")
    with torch.device("meta"):
        assigned = [lazuli.quantize(build()), calibrated()]
    copied = [lazuli.quantize(build()), calibrated()]
    for loaded in assigned + copied:
        loaded.load_state_dict(state, assign=loaded in assigned)
    for loaded in (*assigned, *copied, pickle.loads(pickle.dumps(model))):
        assert quantized_names(loaded) == QUANTIZED and torch.equal(loaded(x), model(x))
    with pytest.raises(RuntimeError, match=r"size mismatch for 3\.weight"):
        build().load_state_dict(state, strict=False)


def test_a_bad_state_names_the_cause():
    model = calibrated()
    state, prefix = copy.deepcopy(model.state_dict()), "5.quantized_weight."
    words, numbers, format = (state[prefix + key] for key in ("words", "numbers", "format"))
    large = torch.full_like(words, 0x7F7F7F7F)

    def with_field(position, value):
        return format.index_fill(0, torch.tensor(position), value)

    for message, changes in (
        ("checksum does not match", {"numbers": numbers + 1}),
        ("is another filter", {"words": words[1:]}),
        ("lacks its numbers", {"numbers": None}),
        ("has version 2", {"format": with_field(0, 2)}),
        ("a zero of 3", {"format": with_field(2, 3)}),
        ("too large", {"words": large, "format": with_field(4, checksum(large, numbers))}),
        (
            "not positive",
            {"numbers": numbers * 0, "format": with_field(4, checksum(words, numbers * 0))},
        ),
    ):
        with pytest.raises(RuntimeError, match=message):
            model.load_state_dict(state | {prefix + key: x for key, x in changes.items()})


@torch.no_grad()
def test_save_pretrained_round_trips(tmp_path):
    config = hf.ResNetConfig(embedding_size=16, hidden_sizes=[32, 64], depths=[1, 1])
    model = calibrated(hf.ResNetForImageClassification(config).eval())
    model.save_pretrained(tmp_path)
    loaded, report = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values()) and quantized_names(loaded) == quantized_names(model) != []
    assert torch.equal(loaded(images(9)).logits, model(images(9)).logits)


@torch.no_grad()
def test_the_kept_state_loads():
    state = load_file(HERE / "filters_1.safetensors")
    wanted = state.pop("result")
    with torch.device("meta"):
        model = lazuli.quantize(build())
    model.load_state_dict(state, assign=True)
    assert error_of(model(images(9)), wanted) < 1e-3
