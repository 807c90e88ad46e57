"""Hooks, patches and callbacks see what eager shows them, and their changes take effect."""

import copy

import peft
import pytest
import torch
import transformers as hf
from transformers.models.llama import modeling_llama

from support.compare import assert_same, count
from support.generation import (
    DETAILS,
    both_loops,
    cache_of,
    check,
    generate,
    pair,
    prompt,
    warnings_in,
)

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")


def same_notes(models, loop, install, **options):
    """`install(model, notes)` may return more options. Gives the notes, which must be eager's."""
    tokens, results = prompt(), []
    for model, how in zip(models, ("plain", loop), strict=True):
        notes = []
        more = install(model, notes) or {}
        output = generate(model, tokens, how, **DETAILS, **options, **more)
        results.append((output.sequences, output.logits, notes))
    assert_same(results[1], results[0])
    return notes


def at_length(length, action):
    def process(tokens, scores):
        if tokens.shape[1] == length:
            action()
        return scores

    return {"logits_processor": [process]}


def note_widths(model, notes):
    attention = next(x.self_attn for x in model.model.layers[::-1] if hasattr(x, "self_attn"))
    attention.register_forward_hook(lambda _, __, out: notes.append(out[1].shape[-1]))


def test_a_steering_hook_is_replayed_and_follows_its_variable(caplog):
    models, strength = pair(), 0.0
    for model in models:
        vector = torch.linspace(-1, 1, 32).to(model.device)
        model.model.layers[0].register_forward_hook(lambda _, __, y, v=vector: y + strength * v)
    for strength in (0.0, 3.0):  # noqa: B007
        check(models, prompt(), "captured")
    assert (count("captures"), count("captured_calls")) == (2, 6)
    assert warnings_in(caplog) == []


@both_loops
@pytest.mark.parametrize("keep", [lambda y: y, torch.Tensor.cpu, lambda y: 1])
def test_a_hook_that_collects(loop, keep):
    def install(model, notes):
        model.model.layers[0].mlp.register_forward_hook(lambda _, __, y: notes.append(keep(y)))

    assert len(same_notes(pair(), loop, install, new=5)) == 5


@both_loops
def test_a_hook_sees_the_usual_attention_weights(loop):
    def install(model, notes):
        model.model.layers[0].mlp.register_forward_hook(lambda _, __, y: notes.append(y.cpu()))
        note_widths(model, notes)

    notes = same_notes(pair(attn_implementation="eager"), loop, install, new=4)
    assert notes[1::2] == [7, 8, 9, 10]


@both_loops
def test_a_hook_that_keeps_the_cache_for_a_processor(loop):
    def install(model, notes):
        def keep(_, __, output):
            held.append(cache_of(output))
            handle.remove()

        held, handle = [], model.register_forward_hook(keep)
        return at_length(9, lambda: notes.append(held[0].get_seq_length()))

    assert same_notes(pair(), loop, install, new=4) == [9]


@both_loops
@pytest.mark.parametrize("kind", ["llama", "mistral", "lfm2"])
def test_a_hook_that_is_installed_midway(kind, loop):
    def install(model, notes):
        return at_length(10, lambda: note_widths(model, notes))

    assert len(same_notes(pair(kind, attn_implementation="eager"), loop, install)) == 2


def test_an_abandoned_step_leaves_no_effect():
    def install(model, notes):
        def add(_, __, y):
            notes[0].add_(y.sum(1))

        notes.append(torch.zeros(1, 32, device=model.device))
        model.model.layers[0].mlp.register_forward_hook(add)
        return at_length(11, lambda: note_widths(model, notes))

    same_notes(pair(attn_implementation="eager"), "captured", install, new=7)
    assert count("captured_calls") == 2


def test_an_abandoned_step_draws_nothing():
    def install(model, notes):
        model.model.layers[0].mlp.act_fn = torch.nn.Dropout(0.3)
        return at_length(9, lambda: note_widths(model, notes))

    same_notes(pair(attn_implementation="eager"), "fixed", install, new=5)


def test_a_step_that_cannot_be_undone_raises():
    model = pair(attn_implementation="eager")[1]
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, y: y * y.max().item())
    with pytest.raises(RuntimeError, match="another hook has had its effect"):
        generate(model, prompt(), "captured", **at_length(8, lambda: note_widths(model, [])))
    assert generate(model, prompt(), "captured", new=2).shape == (1, 9)


@both_loops
@pytest.mark.parametrize("length", [0, 7, 9])
def test_a_patched_attention_gets_real_keys(loop, length, monkeypatch):
    usual = modeling_llama.eager_attention_forward

    def local(module, q, k, v, mask, **options):
        if q.shape[2] == 1:
            k, v, mask = k[:, :, -4:], v[:, :, -4:], None
        return usual(module, q, k, v, mask, **options)

    def use(function):
        monkeypatch.setattr(modeling_llama, "eager_attention_forward", function)

    def install(model, notes):
        use(usual if length else local)
        return at_length(length, lambda: use(local))

    same_notes(pair(attn_implementation="eager"), loop, install, new=5)


@both_loops
@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_callbacks_read_and_edit_the_callers_cache(kind, loop):
    def install(model, notes):
        def edit(tokens, scores):
            layer = cache.layers[0]
            notes.append((cache.get_seq_length(), layer.keys.clone()))
            if tokens.shape[1] == 9:
                layer.values.mul_(2)
            if tokens.shape[1] == 10:
                layer.keys = layer.keys * 2
            return scores

        cache = hf.DynamicCache(config=model.config)
        return {"past_key_values": cache, "logits_processor": [edit]}

    same_notes(pair(kind), loop, install)
    assert count("captured_calls") == (2 if (kind, loop) == ("llama", "captured") else 0)


@both_loops
def test_a_hook_reads_the_callers_cache(loop):
    def install(model, notes):
        cache = hf.DynamicCache(config=model.config)
        model.lm_head.register_forward_hook(lambda *_: notes.append(cache.get_seq_length()))
        return {"past_key_values": cache}

    assert same_notes(pair(), loop, install, new=4) == [7, 8, 9, 10]


def test_an_adapter_and_a_weight_that_change_midway(caplog):
    def lora():
        return peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, lora_alpha=64)

    def install(model, notes):
        def change():
            model.set_adapter("second")
            model.lm_head.weight.data.neg_()

        return at_length(10, change)

    model = peft.get_peft_model(pair()[0], lora(), "first")
    model.add_adapter("second", lora())
    same_notes((model.eval(), copy.deepcopy(model).to("lazuli")), "captured", install, new=7)
    assert (count("captures"), count("captured_calls")) == (2, 4)
    assert warnings_in(caplog) == []


@both_loops
@pytest.mark.parametrize("part", ["forward", "module", "layer"])
def test_a_compiled_model(part, loop):
    torch._dynamo.reset()
    reference, model = pair(num_hidden_layers=1)
    if part == "forward":
        model.forward = torch.compile(model.forward, backend="lazuli")
    elif part == "module":
        model = torch.compile(model, backend="lazuli")
    else:
        model.model.layers[0].mlp.compile(backend="lazuli")
    check((reference, model), prompt(), loop, new=2)
