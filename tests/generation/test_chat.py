"""A chat's next turn goes on from the kept cache only where that gives eager's result."""

import copy
import gc
from unittest import mock

import pytest
import torch
import transformers as hf

import lazuli
from _lazuli.generation.decoding import Decoding
from support.compare import assert_same
from support.generation import (
    check,
    generate,
    pair,
    prompt,
)


@pytest.fixture
def lengths(monkeypatch):
    """The number of tokens that each prompt on the device has left to read."""
    seen, prefill = [], Decoding._prefill

    def spy(self, tokens, config, inputs, **options):
        cache = next(value for value in inputs.values() if isinstance(value, hf.Cache))
        held = [int(x.get_seq_length()) for x in cache.layers if hasattr(x, "keys")]
        outputs = prefill(self, tokens, config, inputs, **options)
        seen.append(tokens.shape[1] - max(held, default=0))
        return outputs

    monkeypatch.setattr(Decoding, "_prefill", spy)
    return seen


def turn(model, tokens=None, **options):
    """The prompt of the next."""
    tokens = prompt() if tokens is None else tokens
    return torch.cat([generate(model, tokens, "captured", **options).cpu(), prompt(1, 3)], 1)


@pytest.mark.parametrize("kind", ["llama", "mistral", "lfm2"])
def test_the_next_turn_reads_only_what_is_new(kind, lengths):
    models = pair(kind)
    tokens = turn(models[1])
    got = generate(models[1], tokens, "captured").cpu()
    assert_same(got, generate(models[0], tokens))
    check(models, torch.cat([got[:, :10], (got[:, 10:12] + 1) % 96], 1), "captured")
    assert lengths == [7, 4, 2 if kind == "llama" else 12]


def test_a_callback_that_changes_nothing_keeps_the_cache(lengths):
    models, options = pair(), {"logits_processor": [lambda _, scores: scores], "new": 8}
    tokens = turn(models[1], turn(models[1], **options), **options)
    check(models, tokens, "captured", **options)
    assert lengths[-1] == 4


LONG = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "original_max_position_embeddings": 14}
CANNOT_GO_ON = {
    "mamba": {"state_size": 8},
    "falcon_mamba": {"state_size": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1},
    "llama": {"rope_parameters": {"rope_type": "longrope", "factor": 2.0} | LONG},
    "gemma2": {"use_bidirectional_attention": True},
}


@pytest.mark.parametrize("kind", CANNOT_GO_ON)
def test_models_that_need_the_whole_chat(kind, lengths):
    models = pair(kind, **copy.deepcopy(CANNOT_GO_ON[kind]))
    check(models, turn(models[1], new=3), "captured", new=3)
    assert lengths == [7, 13]


def keys(model):
    return model.model.layers[0].self_attn.k_proj


CHANGES = {
    "a write": lambda model: keys(model).weight.data.mul_(3),
    "new data": lambda model: setattr(keys(model).weight, "data", keys(model).weight.data * 3),
    "a buffer": lambda model: model.model.rotary_emb.inv_freq.mul_(2),
    "a module": lambda model: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.Tanh()),
    "an attribute": lambda model: setattr(model.model.layers[0].self_attn, "scaling", 2.0),
    "a hook": lambda model: keys(model).register_forward_hook(lambda _, __, y: y * 3),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_between_turns(name):
    models = pair()
    tokens = turn(models[1])
    for model in models:
        CHANGES[name](model)
    check(models, tokens, "captured")


def test_a_window_that_changes_between_turns():
    models = pair("mistral", sliding_window=30)
    tokens = turn(models[1])
    for model in models:
        model.config.sliding_window = 4
    check(models, tokens, "captured")


@pytest.mark.parametrize("earlier_calls", [0, 1])
@pytest.mark.parametrize("name", ["a write", "an attribute", "undone", "a token"])
def test_a_change_during_a_turn(name, earlier_calls):
    models = pair()
    attention = models[1].model.layers[0].self_attn
    usual = attention.scaling

    def change(tokens, scores):
        if name == "undone":
            attention.scaling = 2.0 if tokens.shape[1] == 9 else usual
        elif name == "a token":
            tokens[:, 8:9] = tokens.shape[1]
        elif tokens.shape[1] == 7:
            for model in models:
                CHANGES[name](model)
        return scores

    for _ in range(earlier_calls):
        turn(models[1])
    check(models, turn(models[1], logits_processor=[change]), "captured")


def test_a_hook_that_acts_on_the_prompt_alone():
    models, vector = pair(), torch.zeros(32)
    for model in models:
        model.model.layers[0].register_forward_hook(
            lambda _, __, y: y + vector.to(y.device) if y.shape[1] > 1 else y
        )
    tokens = turn(models[1])
    vector.normal_()
    check(models, tokens, "captured")


def test_a_patch_that_no_step_would_run():
    models, update = pair(), hf.DynamicLayer.update
    tokens = turn(models[1])
    with mock.patch.object(
        hf.DynamicLayer, "update", lambda self, k, *rest, **more: update(self, k * 2, *rest, **more)
    ):
        check(models, tokens, "captured")


def test_autocast_in_the_first_turn_only():
    models = pair()
    with torch.autocast("lazuli", torch.bfloat16):
        tokens = turn(models[1], new=3)
    check(models, tokens, "captured", new=2)


def test_what_is_kept_holds_no_weight():
    model = pair(vocab_size=8000)[1]
    turn(model, new=3)
    gc.collect()
    before = torch.lazuli.memory_allocated()
    lazuli.quantize(model, progress=False)
    gc.collect()
    assert before - torch.lazuli.memory_allocated() > 8000 * 32 * 4
