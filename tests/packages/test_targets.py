"""Packages for other processors, run under QEMU against eager."""

import re

import pytest
import torch
import transformers as hf
from torch import nn

import lazuli
from _lazuli.quantization.convolution import quantized_convolution
from _lazuli.quantization.operator import quantized_linear
from support import fuzzer, packages
from support.compare import assert_same
from support.fuzzer import data


@pytest.fixture
def path(tmp_path):
    with torch.no_grad():
        yield tmp_path / "model.lazuli"


def test_the_loader_takes_the_best_that_the_processor_can_run(path):
    model, x = nn.Sequential(nn.Linear(40, 70), nn.Tanh()), torch.randn(20, 40)

    def function(x):
        return {"y": model(x), "whole": x.half().floor()}

    targets = ["x86-64", "aarch64", "x86-64-v4", "x86-64-v3", "x86-64-v2"]
    lazuli.package(function, [(x,)], path, targets=targets)
    for cpu, target in [
        ("qemu64", "x86-64"),
        ("SandyBridge", "x86-64-v2"),
        ("Haswell,-fma", "x86-64-v2"),
        ("Haswell,-xsave", "x86-64-v2"),
        ("Haswell", "x86-64-v3"),
        ("Dhyana", "x86-64-v3"),  # Hygon's.
        ("neoverse-n1", "aarch64"),
    ]:
        result = packages.emulated(path, x, cpu=cpu)
        assert result.target == target
        assert_same(result.calls[0], function(x))
    assert_same(lazuli.load(path)(x), function(x))


@pytest.mark.parametrize("target", ["x86-64", "x86-64-v2"])
def test_fp16_is_converted_without_f16c_or_libgcc(target, path):
    halves = torch.arange(-(2**15), 2**15).short().view(torch.float16)
    finite = halves[halves.isfinite()].float().sort().values
    ties = torch.cat([(finite[1:] + finite[:-1]) / 2, torch.tensor([65520.0, -65520])])
    beside = [ties.nextafter(torch.tensor(end)) for end in (-torch.inf, torch.inf)]
    singles = torch.cat([halves.float(), ties, *beside, torch.tensor([1e-40, -1e-10, 1e5, -3e38])])

    def function(halves, singles):
        return halves.float(), singles.half(), halves.double(), singles[7].double().half()

    lazuli.package(function, [(halves, singles)], path, targets=target)
    assert not re.search(rb"__(trunc.fhf2|extendhf)", path.read_bytes())
    results = lazuli.load(path)(halves, singles)
    for got, wanted in zip(results, function(halves, singles), strict=True):
        assert torch.equal(got.isnan(), wanted.isnan())
        assert got[~got.isnan()].numpy().tobytes() == wanted[~wanted.isnan()].numpy().tobytes()


def test_a_processor_that_can_run_no_target_is_told_why(path):
    x = torch.ones(3)
    lazuli.package(torch.sin, [(x,)], path, targets=["x86-64-v4", "aarch64"])
    with pytest.raises(RuntimeError, match=r"status 4: (?s:.*)v4 needs avx512f, .*an aarch64 proc"):
        packages.emulated(path, x, cpu="Haswell")


def test_a_narrower_host_packs_weights_for_a_wider_target(path, configure):
    model, x = nn.Sequential(nn.Conv2d(32, 70, 3), nn.Conv2d(70, 9, 1)), torch.randn(1, 32, 30, 30)
    configure(vector_bits="128")
    lazuli.package(model, [(x,)], path, targets=["x86-64-v4", "x86-64-v3"])
    assert_same(lazuli.load(path)(x), model(x))


def test_a_convolutional_model_on_arm_with_large_pages(path):
    config = hf.ResNetConfig(depths=[1, 1], hidden_sizes=[128, 136], embedding_size=32)
    model, x = hf.ResNetForImageClassification(config).eval(), torch.randn(1, 3, 96, 96)
    table = torch.randn(700_000)  # Its block and its blob are cut at pages.

    def function(x):
        return {"logits": model(x).logits, "scan": (table * x[0, 0, 0, 0]).flip(0).cummax(0)[0]}

    lazuli.package(function, [(x,)], path, targets="aarch64")
    assert_same(packages.emulated(path, x, page_bytes=65536).calls[0], function(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_transformer_on_arm(dtype, path):
    config = hf.LlamaConfig(
        vocab_size=99,
        hidden_size=72,
        intermediate_size=90,
        num_hidden_layers=1,
        num_attention_heads=6,
    )
    model = hf.LlamaForCausalLM(config).eval().to(dtype)
    examples = [torch.randint(99, (1, length)) for length in (1, 21)]

    def function(ids):
        return model(ids, use_cache=False).logits

    lazuli.package(function, [(ids,) for ids in examples], path, targets="aarch64")
    for number, ids in enumerate(examples):
        got = packages.emulated(path, ids, signature=number, threads=3).calls[0]["output"]
        assert_same(got, function(ids), 1e-4 if dtype == torch.float32 else 3e-2)
    with pytest.raises(RuntimeError, match=r"status 2: .* out of range in aten::embedding"):
        packages.emulated(path, torch.tensor([[99]]))


def test_the_integer_kernels_with_and_without_their_extensions(path):
    x, codes = torch.randn(19, 200), torch.randint(-128, 128, (19, 50), dtype=torch.int8)
    words = {(b, n): data.random_words(45, 200, b, n, b) for b in (8, 4) for n in (32, 128)}
    filter = data.random_filter(200, 45, 1, (3,), 2)
    matrix = torch.randint(-128, 128, (50, 24), dtype=torch.int8)

    def function(x, codes):
        results = {
            f"int{bits}_{size}_{rows}": quantized_linear(x[:rows], weight, bits)
            for (bits, size), weight in words.items()
            for rows in (1, 19)
        }
        options = [1], [1], [1], 1, 64, 2
        results["convolved"] = quantized_convolution(x.T[None] * 128, *filter, *options)
        return results | {"exact": torch._int_mm(codes, matrix)}

    lazuli.package(function, [(x, codes)], path, targets=["aarch64", "x86-64-v3", "x86-64-v4"])
    for cpu, target in [
        ("cortex-a53", "aarch64"),
        ("neoverse-n1", "aarch64+dotprod"),
        ("Haswell", "x86-64-v3"),
    ]:
        result = packages.emulated(path, x, codes, cpu=cpu)
        assert result.target == target
        assert_same(result.calls[0], function(x, codes))
    assert_same(lazuli.load(path)(x, codes), function(x, codes))


def test_the_fuzzers_networks_on_arm():
    assert fuzzer.reports("network", range(4, 9), "aarch64") == []
