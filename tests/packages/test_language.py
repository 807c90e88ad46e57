"""Packaged language models, against Transformers on eager."""

import collections
import os
import subprocess

import numpy as np
import pytest
import torch
import transformers as hf

import lazuli
import lazuli_runtime
from support import architectures, packages
from support.compare import ROOT, assert_same

pytestmark = pytest.mark.usefixtures("without_gradients")

CONTEXT = 150


def tokens(count, seed=0):
    return torch.randint(3, 99, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def logits_of(model, text):
    return model(torch.tensor([text])).logits[0, -1].float()


def generated(model, prompt, count, **options):
    made = model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False, **options)
    return made[0, len(prompt) :].tolist()


def small_llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 99}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, **heads, initializer_range=0.2)).eval()


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    model, path = small_llama(), tmp_path_factory.mktemp("llama") / "model.lazuli"
    lazuli.package_language_model(model, path, context=CONTEXT, targets=["host", "aarch64"])
    return model, path


def test_it_generates_what_transformers_does(llama):
    model, loaded = llama[0], lazuli.load(llama[1])
    assert loaded.language == (CONTEXT, 99, (2,))
    for count in (1, 2, 40, 129, CONTEXT):
        assert_same(loaded.logits(tokens(count, count)), logits_of(model, tokens(count, count)))
    for options in ({}, {"repetition_penalty": 1.7}):
        wanted, heard = generated(model, tokens(9), 30, **options), []
        assert (
            loaded.generate(tokens(9), max_new_tokens=30, on_token=heard.append, **options)
            == wanted
        )
        assert heard == wanted


def test_the_cache_serves_the_next_turn(llama):
    model, loaded = llama[0], lazuli_runtime.load(llama[1], map=True)
    text = tokens(20)
    text += loaded.generate(np.array(text), max_new_tokens=5, stops=[]) + tokens(7, 1)
    assert loaded.tokens_fed == 24
    assert loaded.generate(text, max_new_tokens=3) == generated(model, text, 3)
    assert loaded.tokens_fed == len(text) + 2
    edited = text[:10] + tokens(4, 2)
    assert_same(torch.from_numpy(loaded.logits(edited)), logits_of(model, edited))
    assert loaded.tokens_fed == len(text) + 6
    for spoil in (loaded.reset, lambda: loaded(np.arange(9), np.array(0))):
        spoil()
        assert_same(torch.from_numpy(loaded.logits(edited)), logits_of(model, edited))


def test_what_ends_a_text(llama):
    loaded = lazuli.load(llama[1])
    whole = loaded.generate(tokens(CONTEXT - 8), stops=[])
    assert len(whole) == 9
    assert (
        loaded.generate(tokens(CONTEXT - 8), stops=[whole[3]]) == whole[: whole.index(whole[3]) + 1]
    )
    assert loaded.generate(tokens(CONTEXT - 8), on_token=lambda _: True) == whole[:1]
    assert loaded.generate(tokens(3), max_new_tokens=0) == []
    with pytest.raises(ZeroDivisionError):
        loaded.generate(tokens(3), on_token=lambda token: token / 0)


@pytest.mark.parametrize("options", [{}, {"top_k": 5}, {"top_p": 0.6}, {"top_k": 9, "top_p": 0.8}])
def test_samples_follow_the_chances_that_transformers_gives(options, llama):
    model, loaded, draws = llama[0], lazuli.load(llama[1]), 4000
    scores = logits_of(model, tokens(5))[None] / 0.8
    scores = hf.TopKLogitsWarper(options.get("top_k", 99))(None, scores)
    chances = hf.TopPLogitsWarper(options.get("top_p", 1.0))(None, scores).softmax(-1)[0]
    options = options | {"temperature": 0.8, "stops": []}
    drawn = collections.Counter(
        loaded.generate(tokens(5), max_new_tokens=1, seed=seed, **options)[0]
        for seed in range(draws)
    )
    counts = torch.tensor([drawn[token] for token in range(99)])
    assert not counts[chances == 0].any()
    assert ((counts - draws * chances).abs() <= 4 * (draws * chances).sqrt() + 2).all()
    texts = [
        loaded.generate(tokens(5), max_new_tokens=20, seed=seed, **options) for seed in (7, 8, 7)
    ]
    assert texts[0] == texts[2] != texts[1]


def test_bad_prompts_and_options_are_named(llama, packaged):
    loaded = lazuli.load(llama[1])
    for prompt, options, error, message in [
        (tokens(CONTEXT + 1), {}, ValueError, "has 151 tokens, and the package's context is 150"),
        ([], {}, ValueError, "at least one token"),
        ([3, 99], {}, IndexError, "token 99 is not in the vocabulary"),
        ([2**32 + 3], {}, IndexError, "is not in the vocabulary"),
        ("text", {}, TypeError, "sequence of token ids"),
        ([[3, 4]], {}, TypeError, "one sequence"),
        ([3], {"temperature": -1}, ValueError, "temperature must be"),
        ([3], {"top_p": 1.5}, ValueError, "top_p must be"),
        ([3], {"top_k": -2}, ValueError, "top_k must be"),
    ]:
        with pytest.raises(error, match=message):
            loaded.generate(prompt, **options)
    with pytest.raises(ValueError, match="no language model"):
        packaged(torch.cos, (torch.ones(2),)).generate([1])


def test_a_c_program_generates_here_and_on_arm(llama, tmp_path):
    model, path = llama
    source, prompt = ROOT / "examples/generate_tokens.c", tokens(131)
    packages.compile_c(source, tmp_path / "generate", lazuli_runtime.prefix())

    def run(*command, **settings):
        arguments = map(str, [*command, path, 12, *prompt])
        return list(
            map(int, subprocess.check_output([*arguments], env=os.environ | settings).split())
        )

    assert run(tmp_path / "generate") == generated(model, prompt, 12)
    assert run(*packages.on_arm(source, tmp_path / "arm")) == generated(model, prompt, 12)
    sampled = lazuli.load(path).generate(prompt, max_new_tokens=12, temperature=1, seed=5)
    assert run(tmp_path / "generate", TEMPERATURE="1", SEED="5") == sampled


@pytest.mark.parametrize("kind", ["gpt2", "gemma2", "mixtral", "lfm2", "mamba"])
def test_other_architectures(kind, path):
    """Learned positions; windows and capped scores; experts; convolutions; a recurrent state."""
    model = architectures.toy(kind)
    lazuli.package_language_model(model, path, context=20)
    assert model.training
    loaded = lazuli.load(path)
    for count in (2, 3, 20, 19, 19, 20):
        assert_same(loaded.logits(tokens(20)[:count]), logits_of(model.eval(), tokens(20)[:count]))


def test_a_quantized_model_on_the_device(path):
    model = small_llama()
    lazuli.quantize(model, "int4")
    wanted = [logits_of(model, tokens(12)[:count]) for count in (11, 12)]
    lazuli.package_language_model(model.to("lazuli"), path, context=16)
    loaded = lazuli.load(path)
    # An activation that rounds the other way moves a logit by a step of 8 bits.
    assert_same([loaded.logits(tokens(12)[:count]) for count in (11, 12)], wanted, 2e-2)


def test_what_is_no_such_decoder_is_refused(path):
    for model, options, error, message in [
        (torch.nn.Linear(2, 2), {}, TypeError, "expected a decoder of Transformers"),
        (architectures.toy("xlm"), {}, ValueError, "it uses no cache"),
        (architectures.toy("roberta"), {}, ValueError, "it gives other logits"),
        (architectures.toy("gpt2"), {"context": 1025}, ValueError, "the model's 1024 positions"),
    ]:
        with pytest.raises(error, match=message):
            lazuli.package_language_model(model, path, **options)
