"""What `lazuli.quantize` does to a model, in eager."""

import copy
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import lazuli
from _lazuli.quantization import entry
from _lazuli.quantization.layers import QuantizedLayer
from _lazuli.quantization.search import importance_of_columns, search
from _lazuli.quantization.words import dequantize
from support.compare import run_python
from support.quantized import TOKENS, TOYS, Net, error_of, logits, matrices, toy

TYPES = {"int8": 8, "int4": 4}


def quantized_names(model):
    return [name for name, layer in model.named_modules() if isinstance(layer, QuantizedLayer)]


def searched(weight, bits, group_size=32, importance=None):
    return dequantize(search(weight, bits, group_size, importance), bits, weight.shape[1])


@pytest.mark.parametrize("size", [1e-30, 1, 1e30])
@pytest.mark.parametrize("columns", [1, 37, 64])
def test_the_search_serves_any_size_and_width(size, columns):
    weight = torch.randn(50, columns) * size
    weight[0], weight[1] = 0, size
    for bits, most in ((8, 0.006), (4, 0.08)):
        got = searched(weight, bits)
        assert error_of(got, weight) < most
        assert (got[0] == 0).all() and error_of(got[1], weight[1]) <= 2**-8


def test_the_search_beats_the_range_and_heeds_small_columns():
    weight = torch.randn(512, 64)
    weight[:, 5] /= 8
    low, high = weight.aminmax(dim=1, keepdim=True)
    by_range = ((weight - low) / (high - low) * 15).round() * (high - low) / 15 + low
    plain, heeding = (searched(weight, 4, 64, x) for x in (None, importance_of_columns(weight)))
    assert error_of(plain, weight) < 0.95 * error_of(by_range, weight)
    assert error_of(heeding[:, 5], weight[:, 5]) < 0.4 * error_of(plain[:, 5], weight[:, 5])


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("kind", TOYS)
def test_a_model_computes_with_the_weights_that_it_shows(kind, dtype, caplog):
    original = toy(kind)
    model = lazuli.quantize(copy.deepcopy(original), dtype)
    assert not [r for r in caplog.records if r.name == "lazuli"]
    assert all(
        p.dim() < 2 or "gate" in n or "router" in n or "bias" in n
        for n, p in model.named_parameters()
    )
    for name, parameter in original.named_parameters():
        shown = model.get_parameter(name)
        assert (shown - parameter).norm() <= parameter.norm() * (0.01 if dtype == "int8" else 0.1)
        parameter.data = shown.detach().clone()
    assert error_of(logits(model), logits(original)) < 0.02


@pytest.mark.parametrize(("kind", "head_is_tied"), [("llama", True), ("mixtral", False)])
def test_a_vocabularys_scores_keep_8_bits(kind, head_is_tied):
    model = lazuli.quantize(toy(kind), "int4")
    assert [m for m in matrices(model).values() if m.bits == 8] == [model.lm_head.quantized_weight]
    for copied in (model, copy.deepcopy(model).to("lazuli")):
        copied.tie_weights()
        table = copied.get_input_embeddings().quantized_weight
        assert (copied.lm_head.quantized_weight is table) == head_is_tied


def test_layers_keep_their_identity_and_free_their_weights():
    net, calls = Net(), []
    layer, old = net.body[0], [weakref.ref(p) for p in net.parameters() if p.dim() == 2]
    layer.register_forward_hook(lambda *_: calls.append(1))
    assert lazuli.quantize(net, "int4", group_size=16) is net
    net(TOKENS)
    assert net.body[0] is layer and isinstance(layer, nn.Linear) and calls == [1]
    assert layer.quantized_weight.words.shape == (75, 3, 3)
    assert [ref() for ref in old] == [None] * 3
    assert lazuli.quantize(nn.Linear(3, 2)).quantized_weight.group_size == 8


@pytest.mark.parametrize(
    ("skip", "wanted"),
    [
        ("body", ["table", "head"]),
        (["2", "h*"], ["body.0"]),
        (lambda name, layer: getattr(layer, "out_features", 0) == 75, ["table", "body.2", "head"]),
    ],
)
def test_skipped_layers_stay(skip, wanted):
    net = lazuli.quantize(Net(), skip=skip)
    assert quantized_names(net) == wanted
    assert len(quantized_names(lazuli.quantize(net, "int4"))) == 4
    assert net.get_submodule(wanted[0]).quantized_weight.bits == 8


class Doubled(nn.Linear):
    def forward(self, x):
        return super().forward(x) * torch.tensor(2, dtype=self.weight.dtype)


class OwnProduct(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T


def test_subclasses_are_quantized_where_they_call_their_base(caplog):
    net = nn.Sequential(Doubled(8, 8), OwnProduct(8, 8), weight_norm(nn.Linear(8, 8)))
    net.extend([nn.Embedding(3, 8, max_norm=1), nn.Linear(8, 8).double()])
    x = torch.randn(5, 8)
    wanted = net[:3](x)
    assert quantized_names(lazuli.quantize(net)) == ["0"]
    assert 0 < error_of(net[:3](x), wanted) < 0.02
    for line in ("1 in floats: a forward", "2 in floats: the weight is no", "max_norm", "float64"):
        assert line in caplog.text
    for copied in (copy.deepcopy(net[0]), pickle.loads(pickle.dumps(net[0]))):
        assert type(copied) is type(net[0]) and torch.equal(copied(x), net[0](x))


@torch.no_grad()
def test_pytorchs_encoder_calls_its_quantized_layers():
    net = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 24, 0.0, batch_first=True), 1)
    x, padding = torch.randn(2, 5, 16), torch.arange(5) >= torch.tensor([[5], [3]])
    wanted = net(x, src_key_padding_mask=padding)
    assert quantized_names(lazuli.quantize(net)) == ["layers.0.linear1", "layers.0.linear2"]
    assert 0 < error_of(net.eval()(x, src_key_padding_mask=padding), wanted) < 0.02


def test_bad_arguments_change_nothing():
    net = Net()
    for error, message, options in (
        (ValueError, "'int8' and 'int4'", {"dtype": "int2"}),
        (ValueError, "'int8' and 'int4'", {"dtype": torch.int8}),
        (ValueError, "multiple of 8, not 12", {"group_size": 12}),
        (ValueError, "multiple of 8, not 0", {"group_size": 0}),
        (ValueError, "'bod', but the model has no such", {"skip": ["head", "bod"]}),
        (TypeError, "names or a function", {"skip": [nn.Linear]}),
    ):
        with pytest.raises(error, match=message):
            lazuli.quantize(net, **options)
    with pytest.raises(TypeError, match="not a dict"):
        lazuli.quantize({})
    net.body[2].weight.data[3, 3] = torch.nan
    with pytest.raises(ValueError, match=r"body\.2\.weight, which holds NaN"):
        lazuli.quantize(net)
    assert quantized_names(net) == []


def test_bad_inputs_raise_as_they_do_in_floats():
    net = lazuli.quantize(Net())
    with pytest.raises(RuntimeError, match=r"37 inputs cannot take a tensor of \[2, 36\]"):
        net.body(torch.ones(2, 36))
    for token in (-1, 96):
        with pytest.raises(IndexError):
            net(torch.tensor([token]))


def test_the_words_do_not_depend_on_the_context():
    net = Net()
    wanted = lazuli.quantize(copy.deepcopy(net), "int4").state_dict()
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        lazuli.quantize(net, "int4")
    torch.testing.assert_close(net.state_dict(), wanted, rtol=0, atol=0)
    net(TOKENS).sum().backward()
    assert net.body[0].bias.grad.any()


def test_only_a_long_job_shows_progress(capsys, monkeypatch):
    lazuli.quantize(Net())
    monkeypatch.setattr(entry, "_QUIET_SECONDS", 0)
    lazuli.quantize(Net(), progress=False)
    assert capsys.readouterr().err == ""
    lazuli.quantize(nn.Sequential(*(nn.Linear(1000, 1000, device="meta") for _ in range(3))))
    assert "3.00M/3.00M" in capsys.readouterr().err


def test_resident_memory_falls(tmp_path):
    source = f"""
        import psutil, torch, lazuli
        from torch import nn

        def megabytes():
            return psutil.Process().memory_info().rss / 2**20

        def layers(device):
            return nn.Sequential(*(nn.Linear(512, 1024, device=device) for _ in range(64)))

        def mapped():
            net = layers("meta")
            net.load_state_dict(torch.load("{tmp_path}/floats.pt", mmap=True), assign=True)
            return net

        torch.save(layers("cpu").state_dict(), "{tmp_path}/floats.pt")
        lazuli.quantize(mapped()[:2].to("lazuli"))
        before, kept = megabytes(), []
        for make in (lambda: layers("cpu"), lambda: layers("cpu").to("lazuli"), mapped):
            kept.append(lazuli.quantize(make(), progress=False))
            print(megabytes() - before)
            before = megabytes()
    """
    # The floats are 128 MB, and their words 36.
    assert max(map(float, run_python(source).split())) < 56
