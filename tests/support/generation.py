"""Toy language models, and their generation on the device beside eager's."""

import copy
from unittest import mock

import pytest
import torch
import transformers as hf

import lazuli
from _lazuli.generation import loops
from support.compare import assert_same, count

SIZES = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.2,
    "pad_token_id": 0,
}
DECODERS = {
    "llama": SIZES,
    "gpt2": {"vocab_size": 96, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 22},
    "mistral": SIZES | {"sliding_window": 5},
    "mixtral": SIZES | {"num_local_experts": 4},
    "lfm2": SIZES | {"layer_types": ["conv", "full_attention"]},
}
ENCODER_DECODERS = {
    "t5": (
        {"vocab_size": 96, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4},
        hf.AutoModelForSeq2SeqLM,
        lambda: prompt(2),
    ),
    "whisper": (
        {"vocab_size": 96, "d_model": 36, "num_mel_bins": 8, "max_source_positions": 10}
        | {"encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48}
        | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "begin_suppress_tokens": None},
        hf.AutoModelForSpeechSeq2Seq,
        lambda: torch.randn(2, 8, 20),
    ),
}
# "fixed" is the plain loop with the cache of fixed capacity that it has on XLA.
LOOPS = {"plain": {}, "fixed": {}, "captured": {"custom_generate": lazuli.generate}}
DETAILS = {"output_logits": True, "output_scores": True, "return_dict_in_generate": True}
both_loops = pytest.mark.parametrize("loop", LOOPS)


def pair(kind="llama", **settings):
    config = hf.AutoConfig.for_model(kind, **DECODERS.get(kind, SIZES) | settings)
    model = hf.AutoModelForCausalLM.from_config(config).eval()
    model.generation_config.update(eos_token_id=None, pad_token_id=0)
    return model, copy.deepcopy(model).to("lazuli")


def prompt(rows=1, length=7):
    return torch.randint(3, 96, (rows, length))


def generate(model, tokens, loop="plain", new=6, **options):
    torch.manual_seed(1)
    options[model.main_input_name] = tokens
    options = {k: v.to(model.device) if torch.is_tensor(v) else v for k, v in options.items()}
    with mock.patch.object(loops, "_compiles_slowly", lambda: loop == "fixed"):
        return model.generate(max_new_tokens=new, **options, **LOOPS[loop])


def check(models, tokens, loop, **options):
    wanted = generate(models[0], tokens, **DETAILS, **options)
    after = torch.rand(1)
    got = generate(models[1], tokens, loop, **DETAILS, **options)
    assert_same(
        (got.sequences, got.logits, got.scores, torch.rand(1)),
        (wanted.sequences, wanted.logits, wanted.scores, after),
    )
    assert count("replays") == 0
    return got, wanted


def cache_of(output):
    return next(value for value in output.values() if isinstance(value, hf.Cache))


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "lazuli"]


def left_padded():
    tokens = prompt(3)
    tokens[0, :3] = tokens[2, :1] = 0
    return tokens, (tokens != 0).long()
