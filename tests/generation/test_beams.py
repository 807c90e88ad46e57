"""Beam search in `lazuli.generate` gives Transformers' beams and scores, and moves no key."""

import copy

import pytest
import torch
import transformers as hf

import lazuli
from support.compare import assert_same, count
from support.generation import (
    ENCODER_DECODERS,
    cache_of,
    check,
    generate,
    left_padded,
    pair,
    prompt,
    warnings_in,
)


def check_beams(models, tokens, **options):
    got, wanted = check(models, tokens, "captured", **{"num_beams": 3} | options)
    assert_same(
        (got.sequences_scores, got.beam_indices), (wanted.sequences_scores, wanted.beam_indices)
    )
    assert {got.sequences.device.type, got.scores[0].device.type} == {"lazuli"}
    ours, theirs = (getattr(c, "self_attention_cache", c) for c in map(cache_of, (got, wanted)))
    assert_same([x.values for x in ours.layers], [x.values for x in theirs.layers])


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "mistral"])
def test_a_left_padded_batch_through_a_growing_cache(kind, attention, caplog):
    tokens, mask = left_padded()
    models = pair(kind, attn_implementation=attention)
    check_beams(models, tokens, attention_mask=mask, new=14, num_return_sequences=2)
    assert (count("captures"), count("captured_calls")) == (2, 11)
    assert warnings_in(caplog) == []


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "temperature": 1.5},
        {"eos_token_id": list(range(10, 25)), "length_penalty": 2.0, "early_stopping": True},
        {"no_repeat_ngram_size": 2, "bad_words_ids": [[5], [6, 7]], "repetition_penalty": 1.2},
        {"logits_processor": [lambda tokens, scores: scores - (tokens[:, -1:] % 3)]},
        {"new": 1},
    ],
)
def test_options(options, caplog):
    check_beams(pair(), prompt(2), **{"new": 12} | options)
    assert warnings_in(caplog) == []


@pytest.mark.parametrize(
    "options",
    [
        {"num_return_sequences": 3},
        {"forced_bos_token_id": 7, "forced_eos_token_id": 9, "eos_token_id": 9},
        {"eos_token_id": list(range(0, 3000, 200)), "min_new_tokens": 2, "early_stopping": True},
        {"eos_token_id": list(range(0, 3000, 160)), "length_penalty": 0.0},
    ],
)
def test_a_vocabulary_of_which_few_tokens_contend(options):
    check_beams(pair(vocab_size=3000), prompt(2), new=25, **options)


def test_a_quantized_model_reads_its_prompt_in_one_row():
    model = lazuli.quantize(pair()[0], progress=False)
    tokens, options = prompt(1, 1), {"num_beams": 4, "num_return_sequences": 4}
    ours = copy.deepcopy(model).to("lazuli")
    assert_same(generate(ours, tokens, "captured", **options), generate(model, tokens, **options))


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("kind", ENCODER_DECODERS)
def test_encoder_decoders(kind, rows, caplog):
    settings, builder, inputs = ENCODER_DECODERS[kind]
    config = hf.AutoConfig.for_model(kind, decoder_start_token_id=1, **settings)
    model = builder.from_config(config).eval()
    models = model, copy.deepcopy(model).to("lazuli")
    for length in (7, 5):
        source = inputs()[:rows, :length] if kind == "t5" else inputs()[:rows]
        wanted = generate(models[0], source, num_beams=4, min_new_tokens=6)
        assert_same(generate(models[1], source, "captured", num_beams=4, min_new_tokens=6), wanted)
    assert count("captures") == 1
    if kind == "t5":
        mask = (torch.arange(9) < torch.tensor([[9], [4]])).long()[-rows:]
        check_beams(models, prompt(rows, 9), num_beams=4, min_new_tokens=6, attention_mask=mask)
    assert warnings_in(caplog) == []


def test_a_step_writes_one_position_and_copies_no_other():
    models, tokens = pair(), prompt(1, 200)
    generate(models[1], tokens, "captured", num_beams=3)
    with lazuli.explain() as explanation:
        got = generate(models[1], tokens, "captured", num_beams=3)
    assert_same(got, generate(models[0], tokens, num_beams=3))
    (step,) = [trace for trace in explanation.traces if trace.runs == 5 and trace.operators > 60]
    layer_bytes = 3 * 2 * 200 * 8 * 4
    moving = [kernel for kernel in step._kernels if kernel.name.startswith(("loop", "copy"))]
    assert max(kernel.bytes for kernel in moving) < layer_bytes / 2


def test_a_hook_that_is_added_midway_gets_the_beams_in_order():
    models, tokens = pair(), prompt(2)

    def run(model, loop):
        seen = []

        def add_hook(so_far, scores):
            if so_far.shape[1] == 11:
                model.model.layers[1].self_attn.register_forward_pre_hook(
                    lambda _, args, kwargs: seen.append(cache_of(kwargs).layers[0].keys.cpu()),
                    with_kwargs=True,
                )
            return scores

        return generate(model, tokens, loop, 9, num_beams=3, logits_processor=[add_hook]), seen

    assert_same(run(models[1], "captured"), run(models[0], "plain"))


def test_a_prompt_that_is_shorter_than_the_beams_are_many():
    check_beams(pair(), prompt(2, 2), num_beams=5)


def test_the_prompt_is_read_once_unless_a_hook_could_tell():
    models, tokens, rows = pair(), prompt(1, 50), []
    with lazuli.explain() as explanation:
        check_beams(models, tokens)
    names = [kernel.name for trace in explanation.traces for kernel in trace._kernels]
    assert any("m=50 " in name for name in names)
    assert not any("m=150 " in name for name in names)
    models[1].model.norm.register_forward_hook(lambda _, args, output: rows.append(len(output)))
    check_beams(models, tokens)
    assert rows == [3] * 6


def test_on_xla(configure):
    configure(backend="xla")
    check_beams(pair(), prompt())
    assert count("captured_calls") == 4


def test_a_recurrent_state_takes_the_plain_loop(caplog):
    check(pair("lfm2"), prompt(), "captured", num_beams=2, new=3)
    assert "more state than keys and values" in caplog.text
