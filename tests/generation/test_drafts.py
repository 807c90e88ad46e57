"""Prompt lookup and an assistant save steps, and change no token."""

import copy

import pytest
import torch

from _lazuli.generation.drafts import Lookup
from support.compare import assert_same, count
from support.generation import DETAILS, cache_of, generate, pair, prompt, warnings_in


def check(models, tokens, drafting, **options):
    """Against eager without a draft. Returns the number of steps."""
    wanted = generate(models[0], tokens, **DETAILS, **options)
    got = generate(models[1], tokens, "captured", **DETAILS, **drafting, **options)
    assert_same((got.sequences, got.logits), (wanted.sequences, wanted.logits))
    assert_same(cache_of(got).layers[1].keys, cache_of(wanted).layers[1].keys)
    assert count("replays") == 0
    return count("captures") + count("captured_calls")


def following(text):
    """A processor that makes the model quote this."""
    return [
        lambda tokens, scores: scores + 99 * (torch.arange(96) == text[tokens.shape[1]]).to(scores)
    ]


@pytest.mark.parametrize("kind", ["llama", "mistral", "gpt2"])
def test_a_reply_that_quotes_its_prompt(kind, caplog):
    models = pair(kind, **{"n_positions": 60} if kind == "gpt2" else {})
    tokens = torch.randperm(93)[None, :20] + 3
    # It goes astray twice, once in the middle of a draft.
    text = torch.cat([tokens[0], tokens[0, :12], tokens[0, 3:17], tokens[0, 1:]])
    options = {"logits_processor": following(text), "new": 40}
    mask = {"attention_mask": (torch.arange(20) > 1).long()[None]}
    assert check(models, tokens, {"prompt_lookup_num_tokens": 10}, **options, **mask) < 27
    assert warnings_in(caplog) == []


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "temperature": 0.3}])
def test_lookup_gives_the_tokens_of_the_same_seed(options):
    models = pair(initializer_range=0.02)
    options = options | {"suppress_tokens": list(range(2, 96))}
    assert check(models, prompt(), {"prompt_lookup_num_tokens": 3}, new=50, **options) < 50


def test_guesses_that_keep_failing_are_not_run():
    lookup, tokens = Lookup(None), torch.randint(8, (600,)).tolist()
    assert sum(bool(lookup.propose(tokens[:end], 2)) for end in range(1, 600)) < 30


@pytest.mark.parametrize("noise", [0, 0.02, 1])
@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_an_assistant(kind, noise, caplog):
    models = pair(kind)
    assistant = copy.deepcopy(models[0])
    with torch.no_grad():
        assistant.lm_head.weight += noise * torch.randn_like(assistant.lm_head.weight)
    drafting = {"assistant_model": assistant.to("lazuli")}
    check(models, prompt(), drafting, new=31)
    assert warnings_in(caplog) == []
    if noise == 0:  # A step of the model, and two of the assistant, for every three tokens.
        before = count("captured_calls") + count("captures")
        steps = check(models, prompt(), drafting, new=31) - before
        assert steps == 30


def test_the_reply_ends_inside_a_draft_and_the_chat_goes_on():
    models, tokens = pair(), prompt()
    drafting = {"assistant_model": copy.deepcopy(models[1])}
    for last in (2, 3, 4):
        ending = generate(models[0], tokens)[0, tokens.shape[1] + last].item()
        options = {"eos_token_id": ending, "attention_mask": torch.ones_like(tokens)}
        wanted = generate(models[0], tokens, **options)
        assert_same(generate(models[1], tokens, "captured", **drafting, **options), wanted)
        tokens = torch.cat([wanted, prompt(1, 2)], 1)


def test_what_cannot_be_drafted_takes_the_plain_loop(caplog):
    models, tokens = pair(), prompt()
    got = generate(models[1], tokens, "captured", assistant_model=copy.deepcopy(models[0]))
    assert_same(got, generate(models[0], tokens))
    assert "its assistant is not a decoder on the device" in caplog.text
    with pytest.raises(ValueError, match="must be positive"):
        generate(models[1], tokens, "captured", prompt_lookup_num_tokens=-1)
