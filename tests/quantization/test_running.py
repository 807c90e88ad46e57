"""A quantized model gives eager's results wherever a model can run."""

import copy

import peft
import pytest
import torch
import transformers as hf

import lazuli
from _lazuli.export.program import export
from _lazuli.quantization.experts import routed_product
from _lazuli.quantization.layers import QuantizedLayer
from _lazuli.quantization.operator import quantized_linear
from _lazuli.quantization.search import search
from support.compare import assert_same, compile_with_lazuli, count
from support.quantized import TOKENS, TOYS, Net, assert_alike, error_of, logits, matrices, toy

both_types = pytest.mark.parametrize("dtype", ["int8", "int4"])
pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")


def pair(model, dtype="int4"):
    lazuli.quantize(model, dtype)
    return model, copy.deepcopy(model).to("lazuli")


@both_types
@pytest.mark.parametrize("kind", TOYS)
@torch.no_grad()
def test_on_the_device_before_or_after_the_move(kind, dtype):
    original = toy(kind)
    later = lazuli.quantize(copy.deepcopy(original).to("lazuli"), dtype)
    model, moved = pair(original, dtype)
    assert_same(later.state_dict(), model.state_dict(), 0)
    for placed in (moved, later):
        assert_alike(logits(placed), logits(model))


@both_types
@torch.no_grad()
def test_captured_compiled_and_on_xla(dtype, configure):
    net, moved = pair(Net(), dtype)
    assert_alike(moved(TOKENS.to("lazuli")), net(TOKENS))
    captured, compiled = lazuli.capture(moved), compile_with_lazuli(net, fullgraph=True)
    for tokens in (TOKENS, TOKENS + 1, TOKENS - 1, TOKENS[:, :4]):
        assert_alike(captured(tokens.to("lazuli")), net(tokens))
        assert_alike(compiled(tokens), net(tokens))
    assert count("captured_calls") == 2 and count("weights_packed") > 0
    assert_same(moved.state_dict(), net.state_dict(), 0)
    configure(backend="xla")
    assert_alike(moved(TOKENS.to("lazuli")), net(TOKENS))


def test_a_captured_step_that_reads_weights_replays_until_they_are_written():
    def step(net, kept, tokens):
        hidden = net.body(net.table(tokens)) + kept[0] + net.table.weight.data[:7]
        loss = (hidden.to(net.head.weight.dtype) @ net.head.weight.T).square().mean()
        return loss, torch.autograd.grad(loss, net.body[0].bias)

    net, moved = pair(Net())
    kept = moved.body[0].weight
    captured = lazuli.capture(lambda tokens: step(moved, kept, tokens))
    for _ in range(2):
        before = count("captured_calls")
        for _ in range(4):
            assert_same(captured(TOKENS.to("lazuli")), step(net, net.body[0].weight, TOKENS), 0.01)
        assert count("captured_calls") >= before + 2
        for each in (net, moved):
            each.body[0].weight.mul_(2), each.table.weight.data.add_(1)


@pytest.mark.parametrize("kind", ["t5", "mixtral"])
@torch.no_grad()
def test_whole_models_compile_as_one_graph(kind):
    model = lazuli.quantize(toy(kind), "int4")
    assert_alike(compile_with_lazuli(logits, fullgraph=True)(model), logits(model))


@both_types
@pytest.mark.parametrize("shapes", [None, [{1: torch.export.Dim("length", max=99)}]])
def test_exported(dtype, shapes):
    net = lazuli.quantize(Net(), dtype)
    program = torch.export.export(net, (TOKENS,), dynamic_shapes=shapes)
    tokens = TOKENS[:, :5] if shapes else TOKENS
    assert torch.equal(program.module()(tokens), net(tokens))
    assert_alike(export(program).load()([tokens])[0], net(tokens))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@torch.no_grad()
def test_narrow_models_and_autocast(dtype):
    net = Net()
    narrow, wide = pair(copy.deepcopy(net).to(dtype), "int8"), pair(net, "int8")
    wanted = net(TOKENS).to(dtype)
    for i, device in enumerate(("cpu", "lazuli")):
        tokens = TOKENS.to(device)
        assert error_of(narrow[i](tokens), wanted) < 0.03
        with torch.autocast(device, dtype):
            assert error_of(wide[i](tokens), wanted) < 0.03
        assert error_of(wide[i].to(dtype)(tokens), wanted) < 0.03


@pytest.mark.parametrize("loop", [{}, {"custom_generate": lazuli.generate}], ids=["plain", "ours"])
@pytest.mark.parametrize("kind", ["gemma", "gpt2", "mixtral", "t5"])
def test_generation(kind, loop, caplog):
    model, moved = pair(toy(kind))
    options = {"output_logits": True, "return_dict_in_generate": True, "max_new_tokens": 12}
    wanted = model.generate(TOKENS[:1], **options)
    got = moved.generate(TOKENS[:1].to("lazuli"), **options, **loop)
    assert_same(got.sequences, wanted.sequences)
    assert_alike(torch.cat(got.logits), torch.cat(wanted.logits))
    # The plain loop keeps Transformers' cache, and so plans its attention for each of the 12.
    assert count("traces_compiled") < (10 if loop else 10 + 12)
    assert count("captured_calls") >= 9 or not loop
    assert not [record for record in caplog.records if record.name == "lazuli"]


@pytest.mark.parametrize("rows", [0, 3, 5, 6, 16])
def test_any_routing_fits_the_experts_blocks(rows):
    words = torch.stack([search(torch.randn(6, 20), 4, 8) for _ in range(3)])
    x = torch.randn(rows, 20)
    ramp = torch.arange(rows)
    for experts in (ramp % 3, ramp * 0, ramp * 0 + 2, ramp.clamp(max=2), torch.randint(3, (rows,))):
        wanted = torch.stack([quantized_linear(x, matrix, 4) for matrix in words])[experts, ramp]
        assert_same(routed_product(x, words, 4, experts), wanted)


def with_lora(model, **options):
    torch.manual_seed(1)
    options = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(**options))


def gradients(model):
    logits(model).square().mean().backward()
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral", "gpt_oss"])
def test_lora_has_eagers_gradients_in_any_order(kind):
    floats = toy(kind)
    options = {"target_parameters": ["gate_up_proj", "down_proj"]} if kind == "gpt_oss" else {}
    model = with_lora(lazuli.quantize(copy.deepcopy(floats)), **options)
    moved = copy.deepcopy(model).to("lazuli")
    wanted = gradients(model)
    assert_alike(gradients(moved), wanted)
    adapted = with_lora(floats, **options)
    assert error_of(gradients(copy.deepcopy(adapted)), wanted) < 0.06
    assert_alike(gradients(lazuli.quantize(adapted)), wanted)
    assert len(matrices(model)) == len(matrices(adapted)) == len(matrices(moved))


def test_an_adapter_of_float_experts_loads_replays_and_merges(tmp_path):
    floats = toy("mixtral")
    base = lazuli.quantize(copy.deepcopy(floats))
    before, unadapted = len(matrices(base)), logits(base)
    experts = {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}
    with_lora(floats, **experts).save_pretrained(tmp_path)
    model = peft.PeftModel.from_pretrained(base, tmp_path)
    with torch.no_grad():
        wanted = logits(model)
        assert error_of(wanted, logits(floats)) < 0.03 and len(matrices(model)) == before
        moved = copy.deepcopy(model).to("lazuli")
        captured = lazuli.capture(lambda tokens: logits(moved, tokens))
        for _ in range(4):
            assert_alike(captured(TOKENS.to("lazuli")), wanted)
        assert count("captured_calls") > 0
        with model.disable_adapter():
            assert torch.equal(logits(model), unadapted)
    assert error_of(logits(model.merge_and_unload()), wanted) < 0.03


def test_lora_trains_on_the_device_and_merges():
    model = with_lora(lazuli.quantize(toy("llama").to("lazuli"), "int4"), init_lora_weights=True)
    words, tokens = copy.deepcopy(matrices(model)), TOKENS.to("lazuli")
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.02), []
    for _ in range(12):
        optimizer.zero_grad()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.7 * losses[0]
    assert all(torch.equal(words[name].words, m.words) for name, m in matrices(model).items())
    wanted = logits(model).cpu()
    assert error_of(logits(model.merge_and_unload()), wanted) < 0.02
    assert isinstance(model.lm_head, QuantizedLayer) and model.config.tie_word_embeddings


def test_lora_reaches_a_weight_that_is_named_as_a_parameter():
    floats, options = toy("llama"), {"target_modules": [], "target_parameters": ["q_proj.weight"]}
    model = with_lora(lazuli.quantize(copy.deepcopy(floats)), **options)
    assert error_of(gradients(model), gradients(with_lora(floats, **options))) < 0.06


def test_a_head_that_peft_trains_is_float():
    model = lazuli.quantize(toy("llama", hf.AutoModelForSequenceClassification))
    head = with_lora(model, task_type="SEQ_CLS").score.modules_to_save["default"]
    assert not isinstance(head, QuantizedLayer) and head.weight.requires_grad
