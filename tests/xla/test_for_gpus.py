"""The programs that a GPU would get: compiled for an H100, or run on XLA's CPU client."""

import json
import re

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lazuli
from _lazuli.xla import pjrt
from support import h100
from support.compare import assert_same, check_on_device, count
from support.h100.steps import BESIDE_JAX, as_on_cuda, from_jax, pending


@pytest.fixture
def on_cuda():
    with as_on_cuda():
        yield


@pytest.mark.long
def test_traffic_on_an_h100_is_near_that_of_jax():
    for name, step in BESIDE_JAX.items():
        ours, theirs = (h100.traffic(h100.launches(text)) for text in step())
        assert ours <= 1.2 * theirs, name
    found = h100.launches(attention(torch.bfloat16, 2, torch.zeros(2, 1, 64, 64), False, None))
    assert sum("cudnn" in launch.kind for launch in found) == 2


def attention(dtype, key_heads, mask, causal, scale, features=32):
    q, k, v = (
        torch.zeros(2, heads, 64, features, dtype=dtype).to("lazuli").requires_grad_()
        for heads in (4, key_heads, key_heads)
    )
    mask = mask if mask is None else mask.to("lazuli", dtype)
    y = F.scaled_dot_product_attention(q, k, v, mask, 0, causal, scale=scale, enable_gqa=True)
    return pending(*torch.autograd.grad(y, (q, k, v), y))


def cudnn_calls(text):
    """Each with its target, descriptor, layouts and types, as MLIR reads them."""
    from jax._src.interpreters import mlir
    from jaxlib.mlir import ir

    calls = []

    def note(op):
        if (
            op.name == "stablehlo.custom_call"
            and "cudnn" in op.attributes["call_target_name"].value
        ):
            plain = ("call_target_name", "api_version", "operand_layouts", "result_layouts")
            calls.append(
                {name: str(op.attributes[name]) for name in plain}
                | {"descriptor": json.loads(op.attributes["backend_config"].value)}
                | {"types": [str(value.type) for value in (*op.operands, *op.results)]}
            )
        return ir.WalkResult.ADVANCE

    with mlir.make_ir_context():
        ir.Module.parse(text).operation.walk(note)
    return calls


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    ("key_heads", "mask", "causal", "scale"),
    [(4, None, True, None), (2, None, False, 0.3), (1, (2, 1, 64, 64), False, None)],
)
def test_attention_is_the_call_that_jax_makes(dtype, key_heads, mask, causal, scale):
    def gradients(q, k, v, bias):
        def attend(q, k, v):
            options = {"scale": scale, "is_causal": causal, "implementation": "cudnn"}
            return jax.nn.dot_product_attention(q, k, v, bias, **options)

        y, backward = jax.vjp(attend, q, k, v)
        return backward(y)

    shapes = [(2, 64, heads, 32) for heads in (4, key_heads, key_heads)] + [mask]
    theirs = from_jax(
        gradients, *(shape and jax.ShapeDtypeStruct(shape, dtype) for shape in shapes)
    )
    ours = attention(getattr(torch, dtype), key_heads, mask and torch.zeros(mask), causal, scale)
    assert len(cudnn_calls(ours)) == 2
    assert cudnn_calls(ours) == cudnn_calls(theirs)


@pytest.mark.parametrize(("dtype", "features"), [(torch.float32, 32), (torch.bfloat16, 20)])
def test_other_attention_is_spelled_out(dtype, features):
    assert "custom_call" not in attention(dtype, 4, None, True, None, features)


def masked_attention(device):
    q, k, v = (torch.randn(2, n, 16, 8).bfloat16().to(device).requires_grad_() for n in (4, 2, 2))
    mask = torch.rand(2, 1, 16, 16) < 0.7
    mask[1, 0, 3] = False
    y = F.scaled_dot_product_attention(q, k, v, mask.to(device), enable_gqa=True)
    return y, torch.autograd.grad(y, (q, k, v), torch.randn(y.shape).bfloat16().to(device))


def test_attention_is_spelled_out_if_cudnn_fails(on_cuda, caplog):
    check_on_device(masked_attention, 0.05)
    assert ("attention is spelled out" in caplog.text) == (pjrt.platform() != "cuda")


def like_cudnn(call, fault):
    """StableHLO that computes what the documentation of that call says."""
    types = re.findall(r"tensor<([\dx]+)x(\w+)>", " ".join(call["types"]))
    arguments = [
        jax.ShapeDtypeStruct(
            tuple(map(int, sizes.split("x"))), {"bf16": "bfloat16"}.get(t, "float32")
        )
        for sizes, t in types[: 7 if "Backward" in call["call_target_name"] else 4]
    ]
    scale, jnp = call["descriptor"]["cudnn_fmha_backend_config"]["fmha_scale"] * fault, jax.numpy

    def wide(x, heads=4):
        return jnp.repeat(x.astype("float32"), heads // x.shape[2], 2)

    def scores(q, k, bias):
        return jnp.einsum("btnh,bsnh->bnts", wide(q), wide(k)) * scale + bias

    def forward(q, k, v, bias):
        total = jax.nn.logsumexp(scores(q, k, bias), -1)
        weights = jnp.exp(scores(q, k, bias) - total[..., None])
        y = jnp.einsum("bnts,bsnh->bnth", weights, wide(v))
        return y.astype(q.dtype), total, jnp.zeros(0, "uint8")

    def backward(q, k, v, total, grad, bias, y):
        weights = jnp.exp(scores(q, k, bias) - total[..., None])
        along = jnp.einsum("btnh,btnh->bnt", wide(grad), wide(y))[..., None]
        slopes = weights * (jnp.einsum("btnh,bsnh->bnts", wide(grad), wide(v)) - along) * scale
        of_keys = [
            jnp.einsum("bnts,btnh->bnsh", a, wide(b)).reshape(2, 2, 2, 16, 8).sum(2).astype(q.dtype)
            for a, b in ((slopes, q), (weights, grad))
        ]
        of_query = jnp.einsum("bnts,bsnh->bnth", slopes, wide(k)).astype(q.dtype)
        return of_query, *of_keys, jnp.zeros(0, "uint8")

    return jax.jit(forward if len(arguments) == 4 else backward).lower(*arguments).as_text()


@pytest.mark.parametrize("fault", [1, 1.5])
def test_attention_with_a_stand_in_for_cudnn(on_cuda, monkeypatch, caplog, fault):
    def compile_with_stand_ins(text):
        functions = []
        for number, call in enumerate(cudnn_calls(text)):
            module = like_cudnn(call, fault)
            body = module[module.index("func.func") : module.rindex("}")]
            functions.append(
                body.replace("public @main", "private @main").replace("@", f"@s{number}")
            )
            pattern = r'"stablehlo.custom_call"(\(.*?\)) \{.*\} :'
            text = re.sub(pattern, rf"func.call @s{number}main\1 :", text, count=1)
        stood_in.append(len(functions))
        return compile(text[: text.rindex("}")] + "".join(functions) + "}")

    compile, stood_in = pjrt.compile, []
    monkeypatch.setattr(pjrt, "compile", compile_with_stand_ins)
    check_on_device(masked_attention, 0.05)
    assert stood_in[-1] == (2 if fault == 1 else 0)
    assert ("kernel gives other results" in caplog.text) == (fault != 1)


@pytest.mark.parametrize(("allowed", "platform"), [(True, "cuda"), (False, "cuda"), (True, "cpu")])
def test_convolutions_follow_cudnns_tf32_setting(allowed, platform):
    x = torch.ones(1, 4, 6, 6).to("lazuli")
    with torch.backends.cudnn.flags(allow_tf32=allowed):
        text = lazuli.ir(F.conv2d(x, x.view(4, 4, 3, 3)), format="stablehlo", platform=platform)
    assert ("precision HIGH>" in text) == (allowed and platform == "cuda")
    with pytest.raises(ValueError, match="platforms are: cpu, cuda, tpu"):
        lazuli.ir(x, platform="gpu")


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
@pytest.mark.parametrize(
    "options",
    [
        {"stride": 2, "padding": 1},
        {"stride": (3, 1), "dilation": (2, 3), "groups": 2},
        {"stride": 4, "padding": 3, "groups": 4},
    ],
)
def test_each_gradient_of_a_convolution_is_one(kind, options):
    def program(device):
        layer, x = kind(4, 8, 3, **options).to(device), torch.randn(2, 4, 11, 12).to(device)
        y = layer(x.requires_grad_())
        found = torch.autograd.grad(y, [x, layer.weight], y)
        if device == "lazuli":
            assert pending(*found).count('"stablehlo.convolution"') == 3
        return y, found

    check_on_device(program)


@pytest.mark.parametrize("norm", ["batch", "layer", "group"])
def test_norms_use_no_fp64_and_bear_an_offset_and_an_outlier(norm):
    function = {
        "batch": lambda x: F.batch_norm(x, None, None, training=True),
        "layer": lambda x: F.layer_norm(x, x.shape[1:]),
        "group": lambda x: F.group_norm(x, 2),
    }[norm]
    for offset, outlier in ((1e4, 0), (0, 1e3)):
        x = torch.randn(4, 6, 32, 32) + offset
        x[0, :, 0, 0] += outlier
        x[0, :, 1, 1] += outlier
        x[2, :, 15, 15] += outlier
        y = function(x.to("lazuli"))
        assert set(re.findall(r"<([\dx]*)f64>", pending(y))) <= {"", "1x"}  # Its numbers.
        assert_same(y.double(), function(x.double()), 2e-3 if offset else 1e-4)
    assert function(torch.full((4, 6, 8, 8), 0.1).to("lazuli")).abs().max().item() == 0


def test_16_bit_products_give_16_bits_where_nothing_reads_their_sums(on_cuda):
    def program(device):
        layers = nn.Conv1d(8, 8, 3), nn.GELU(), nn.Linear(14, 24)
        x = torch.randn(4, 8, 16).bfloat16().to(device).requires_grad_()
        y = nn.Sequential(*layers).to(device, torch.bfloat16)(x)
        (gradient,) = torch.autograd.grad(y, x, y)
        if device == "lazuli":
            products = re.findall(
                r'"stablehlo\.(?:dot_general|convolution)".*-> (.*)', pending(gradient)
            )
            assert len(products) == 4 and all(each.endswith("xbf16>") for each in products)
        # Its sums would overflow before they are scaled.
        large = torch.full((4, 64), 100.0).half().to(device)
        return y, gradient, torch.addmm(large[:, :4], large, large.T, alpha=0.01)

    check_on_device(program, 0.03)


@pytest.mark.parametrize("rows", [1, 4, 5])
@pytest.mark.parametrize("dtype", ["int8", "int4"])
@torch.no_grad()
def test_quantized_weights(dtype, rows):
    model = lazuli.quantize(nn.Sequential(nn.Linear(200, 72)), dtype, progress=False)
    x = torch.randn(rows, 200)
    wanted = model(x)
    assert_same(model.to("lazuli")(x.to("lazuli")), wanted, 1e-3)


def test_an_accelerator_draws_its_own_numbers_by_default(on_cuda, configure):
    configure(draws="auto")
    x = torch.ones(1 << 14).to("lazuli")
    kept = np.count_nonzero(F.dropout(x, 0.25).cpu())
    assert abs(kept / len(x) - 0.75) < 0.02
    assert lazuli.metrics.library_calls() == {} and count("xla_bytes_uploaded") < x.nbytes + 1024
    with pytest.raises(IndexError):
        torch.bernoulli(x * 2).cpu()
    configure(draws="eager")
    check_on_device(lambda device: F.dropout(x.to(device), 0.25), 0)
