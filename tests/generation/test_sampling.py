"""The loop on the host gives the tokens of Transformers' own, and a steady token does little."""

import re

import pytest
import torch
import transformers as hf

import lazuli
from _lazuli.generation import inputs
from support.compare import assert_same, count
from support.generation import generate, left_padded, pair, prompt

WORDS = 2000
MANY_ENDS = list(range(5, WORDS, 12))


class Streamer(list):
    def put(self, tokens):
        self.append(tokens.tolist())

    def end(self):
        self.append("end")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"eos_token_id": MANY_ENDS, "pad_token_id": 3},
        {"eos_token_id": MANY_ENDS, "min_new_tokens": 9},
        {"eos_token_id": MANY_ENDS, "min_length": 14, "do_sample": True},
        {"suppress_tokens": list(range(1000, 3000)), "begin_suppress_tokens": list(range(900))},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "max_time": 1000},
        {"do_sample": True, "top_k": 0},
        {"do_sample": True, "top_k": 0, "top_p": 0.3, "min_p": 0.2},
        {"do_sample": True, "top_k": 30, "top_p": 0.7, "temperature": 0.6},
        {"do_sample": True, "top_k": 40, "typical_p": 0.6, "renormalize_logits": True},
        {"do_sample": True, "top_k": 40, "epsilon_cutoff": 0.02, "eta_cutoff": 0.05},
    ],
    ids=str,
)
@pytest.mark.parametrize("details", [{}, {"return_dict_in_generate": True, "output_scores": True}])
def test_tokens_and_what_is_streamed(options, details):
    models, (tokens, mask) = pair(vocab_size=WORDS), left_padded()
    results = []
    for model, loop in zip(models, ("plain", "captured"), strict=True):
        streamer = Streamer()
        made = generate(
            model, tokens, loop, 30, attention_mask=mask, streamer=streamer, **options, **details
        )
        kept = (made.sequences, made.scores, made.logits) if details else made
        results.append((type(made), list(streamer), kept, torch.rand(1)))
    assert results[0][:2] == results[1][:2]
    assert_same(results[1][2:], results[0][2:])
    assert count("captured_calls") > 0
    assert lazuli.metrics.fallbacks() == {}


def test_a_chat_with_the_device_as_the_default():
    models, tokens = pair(), prompt()
    for _ in range(2):
        wanted = generate(models[0], tokens, do_sample=True, top_p=0.8)
        with torch.device("lazuli"):
            assert_same(generate(models[1], tokens, "captured", do_sample=True, top_p=0.8), wanted)
        tokens = wanted


def test_chances_that_are_undefined_raise():
    model = pair()[1]
    model.lm_head.weight.data[5] = torch.nan
    with pytest.raises(RuntimeError, match="probability tensor"):
        generate(model, prompt(), "captured", do_sample=True)


def test_most_tokens_only_refill_the_inputs_of_the_one_before(monkeypatch):
    made, of = [], inputs.FixedInputs.of
    model = pair()[1]
    monkeypatch.setattr(inputs.FixedInputs, "of", lambda *args: made.append(1) or of(*args))
    generate(model, prompt(), "captured", new=120)
    assert count("captured_calls") > 100
    assert len(made) < 25  # For each capacity and each audit.


def test_a_layer_of_a_token_has_few_barriers(configure, tmp_path):
    """So that 30 layers have fewer than 300. A launch for one thread needs none."""
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_key_value_heads": 3}
    config = hf.LlamaConfig(vocab_size=96, num_hidden_layers=2, num_attention_heads=9, **sizes)
    model = lazuli.quantize(hf.LlamaForCausalLM(config).eval(), progress=False).to("lazuli")

    class StartsTheDump(Streamer):
        def put(self, tokens):
            super().put(tokens)
            is_on = len(self) == 4
            configure(dump_file=str(tmp_path / "plan") if is_on else "", dump_detail="plan")

    generate(model, prompt(1, 300), "captured", streamer=StartsTheDump(), eos_token_id=None)
    outermost = re.split(r"\n(?!else| )", (tmp_path / "plan").read_text())
    shared = [node for node in outermost if re.search(r": \d+ threads", node)]
    assert 4 <= len(shared) <= 9  # Equal layers are listed once.
