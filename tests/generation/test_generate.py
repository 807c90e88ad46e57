"""Both loops on the device give the tokens and the logits of Transformers' loop in eager."""

import copy
import pickle

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf

import lazuli
from support.compare import assert_same, count
from support.generation import (
    DECODERS,
    ENCODER_DECODERS,
    both_loops,
    cache_of,
    check,
    generate,
    left_padded,
    pair,
    prompt,
    warnings_in,
)

# The name that every supported release of Transformers takes.
pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")


@pytest.mark.parametrize("kind", DECODERS)
def test_a_left_padded_batch_through_a_growing_cache(kind, caplog):
    tokens, mask = left_padded()
    got, wanted = check(pair(kind), tokens, "captured", attention_mask=mask, new=14)
    assert (count("captures"), count("captured_calls")) == (2, 11)
    assert warnings_in(caplog) == []
    ours, theirs = cache_of(got), cache_of(wanted)
    assert type(ours) is type(theirs)
    assert_same(ours.layers[1].keys, theirs.layers[1].keys)
    assert ours.get_seq_length(1) == theirs.get_seq_length(1)


@both_loops
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.7, "top_k": 20},
        {"top_p": 0.8, "top_k": 0, "repetition_penalty": 1.3, "num_return_sequences": 2},
    ],
)
def test_sampling_from_the_same_seed(loop, options):
    check(pair(), prompt(2), loop, do_sample=True, new=12, **options)


def test_on_xla(configure):
    configure(backend="xla")
    check(pair(), prompt(), "captured", do_sample=True)
    assert count("captured_calls") == 4


class Streamer(list):
    def put(self, tokens):
        self.append(tokens.tolist())

    def end(self):
        self.append("end")


@both_loops
def test_streamers_criteria_and_processors(loop):
    def forbid_by_position(tokens, scores):
        return scores.index_fill(1, (tokens[:, -1:].sum(0) + tokens.shape[1]) % 96, -torch.inf)

    def stop(tokens, scores, **_):
        return (tokens[:, 7:] % 5 == 0).sum(1) >= 2

    models, tokens, streamers = pair(), prompt(2), (Streamer(), Streamer())
    ending = generate(models[0], tokens)[0, -3].item()
    options = {
        "logits_processor": [forbid_by_position],
        "stopping_criteria": [stop],
        "eos_token_id": ending,
        "new": 40,
    }
    wanted = generate(models[0], tokens, streamer=streamers[0], **options)
    assert_same(generate(models[1], tokens, loop, streamer=streamers[1], **options), wanted)
    assert streamers[0] == streamers[1]
    assert wanted.shape[1] < 47


@pytest.mark.parametrize("kind", ENCODER_DECODERS)
def test_encoder_decoders(kind, caplog):
    settings, builder, inputs = ENCODER_DECODERS[kind]
    config = hf.AutoConfig.for_model(kind, decoder_start_token_id=1, **settings)
    model = builder.from_config(config).eval()
    models = model, copy.deepcopy(model).to("lazuli")
    for loop in ("captured", "captured", "plain"):
        check(models, inputs(), loop, min_new_tokens=6)
    assert (count("captures"), count("captured_calls")) == (1, 9)
    assert warnings_in(caplog) == []


class Compiles(list):
    """Counters as of each token."""

    def put(self, _):
        self.append((count("traces_compiled"), count("bytes_copied"), count("operators_recorded")))

    def end(self):
        pass


@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral"])
def test_a_fixed_cache_stops_compiling_and_is_not_copied(kind, cache):
    models, tokens, seen = pair(kind), prompt(2, 4), Compiles()
    options = {"attention_mask": (tokens > tokens.min()).long().cummax(1).values, "new": 10}
    options |= {"cache_implementation": cache, "repetition_penalty": 1.2}
    assert_same(
        generate(models[1], tokens, "fixed", streamer=seen, **options),
        generate(models[0], tokens, **options),
    )
    assert seen[3][0] == seen[-1][0]
    if kind != "mixtral":  # Its routing may raise, so nothing is overwritten before that.
        assert seen[-1][1] == seen[2][1]


def test_experts_do_not_copy_a_cache_of_real_size():
    models, tokens, seen = pair("mixtral", head_dim=64), prompt(1, 130), Compiles()
    got = generate(models[1], tokens, "captured", streamer=seen)
    assert_same(got, generate(models[0], tokens))
    assert seen[-1][1] - seen[-2][1] < 1024


def test_a_sliding_window_holds_little_more_than_itself():
    models, tokens, held = pair("mistral", head_dim=64), prompt(1, 400), []

    def note(_, scores):
        held.append(torch.lazuli.memory_allocated())
        return scores

    generate(models[1], tokens[:, :9], "captured", logits_processor=[note])
    got = generate(models[1], tokens, "captured", 40, logits_processor=[note])
    assert_same(got, generate(models[0], tokens, new=40))
    assert held[-1] - held[5] < 100 * 2 * 2 * 2 * 64 * 4


@pytest.mark.parametrize("backend", ["cpu", "xla"])
def test_only_on_xla_does_plain_generate_swap_the_cache(backend, configure):
    configure(backend=backend)
    models, tokens, seen = pair(hidden_size=40), prompt(), Compiles()
    got = models[1].generate(tokens.to("lazuli"), max_new_tokens=6, streamer=seen)
    assert_same(got, generate(models[0], tokens))
    assert (seen[3][0] == seen[-1][0]) == (backend == "xla")


def test_a_static_cache_costs_by_what_is_used():
    models, tokens = pair(), prompt()
    caches = [hf.StaticCache(model.config, 4096) for model in models]
    wanted = generate(models[0], tokens, past_key_values=caches[0])
    with lazuli.explain() as explanation:
        assert_same(generate(models[1], tokens, "captured", past_key_values=caches[1]), wanted)
    (step,) = [trace for trace in explanation.traces if trace.runs == 5 and trace.operators > 60]
    assert not any("4096" in kernel.name for kernel in step._kernels)
    assert_same(caches[1].layers[1].values, caches[0].layers[1].values)


@both_loops
@pytest.mark.parametrize("kind", ["llama", "mistral", "lfm2"])
def test_the_callers_cache_goes_on_to_the_next_turn(kind, loop):
    models, tokens = pair(kind), prompt()
    caches = [hf.DynamicCache(config=model.config) for model in models]
    for _ in range(2):
        wanted = generate(models[0], tokens, past_key_values=caches[0])
        assert_same(generate(models[1], tokens, loop, past_key_values=caches[1]), wanted)
        tokens = torch.cat([wanted, prompt(1, 3)], 1)


def test_a_long_chat_prints_no_warning(caplog):
    model, tokens = pair(num_hidden_layers=1)[1], prompt()
    for turn in range(20):
        reply = generate(model, tokens, "captured" if turn < 10 else "plain", new=3).cpu()
        tokens = torch.cat([reply, prompt(1, 1 + turn)], 1)
    assert warnings_in(caplog) == []
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same(generate(other, tokens, "captured", 2), generate(model, tokens, new=2).cpu())


FALLBACKS = {
    "its beams have a static cache": ({}, {"num_beams": 2, "cache_implementation": "static"}),
    "use_cache is off": ({}, {"use_cache": False}),
    "a host read": ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, {}),
}


@pytest.mark.parametrize("reason", FALLBACKS)
def test_what_cannot_be_captured_takes_the_plain_loop_and_says_so_once(reason, caplog):
    settings, options = FALLBACKS[reason]
    models = pair(**copy.deepcopy(settings))
    for _ in range(2):
        check(models, prompt(), "captured", new=3, **options)
    (warning,) = warnings_in(caplog)
    assert f"plain loop for LlamaForCausalLM: {reason}" in warning


@both_loops
def test_an_attention_of_the_users_that_takes_no_mask(loop):
    def attend(module, query, key, value, mask, **_):
        causal = query.shape[2] > 1
        y = F.scaled_dot_product_attention(query, key, value, is_causal=causal, enable_gqa=True)
        return y.transpose(1, 2), None

    hf.AttentionInterface.register("maskless", attend)
    check(pair(attn_implementation="maskless"), prompt(), loop, new=3)


@both_loops
@pytest.mark.parametrize("method", ["lora", "prompt"])
def test_peft(method, loop):
    config = {
        "lora": peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False),
        "prompt": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    }[method]
    model, tokens = peft.get_peft_model(pair()[0], config).eval(), prompt()
    models = model, copy.deepcopy(model).to("lazuli")
    check(models, tokens, loop, attention_mask=torch.ones_like(tokens), new=3)
    assert count("captured_calls") == ((method, loop) == ("lora", "captured"))


@both_loops
def test_attention_dropout_draws_as_in_eager(loop):
    check([model.train() for model in pair(attention_dropout=0.3)], prompt(), loop, new=3)


@both_loops
def test_hidden_states(loop):
    got, wanted = check(pair(), prompt(), loop, output_hidden_states=True)
    assert_same(got.hidden_states, wanted.hidden_states)


def test_a_model_on_the_cpu_and_a_direct_call(caplog):
    model, tokens = pair()[0], prompt()
    assert_same(generate(model, tokens, "captured"), generate(model, tokens))
    assert "it is on cpu" in caplog.text
    with pytest.raises(TypeError, match=r"custom_generate=lazuli\.generate"):
        lazuli.generate(model, tokens)
