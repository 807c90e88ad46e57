"""Under continuous batching, each request gets the greedy text that eager gives it alone."""

import pytest
import torch
import transformers as hf

import lazuli
from _lazuli.serving.manager import Manager, why_not_paged
from support.compare import assert_same, count
from support.generation import generate, pair, warnings_in

MODELS = {
    "llama": {},
    "gpt2": {"n_positions": 90},
    "mistral": {},
    "mixtral": {},
    "qwen2": {"sliding_window": 6, "use_sliding_window": True, "max_window_layers": 1},
}


def prompts(*lengths):
    return [torch.randint(3, 96, (length,)).tolist() for length in lengths]


def alone(model, texts, new):
    return [generate(model, torch.tensor([x]), new=new)[0, len(x) :].tolist() for x in texts]


def together(model, texts, new, sampling=None, **pool):
    how = hf.GenerationConfig(max_new_tokens=new, eos_token_id=-1, **sampling or {})
    config = hf.ContinuousBatchingConfig(**pool) if pool else None
    replies = model.generate_batch(texts, how, config)
    assert count("replays") == 0
    return [reply.generated_tokens for reply in replies.values()]


@pytest.mark.parametrize("kind", MODELS)
def test_requests_that_come_and_go(kind, caplog):
    """Prompts are read in parts, beside the tokens of other requests."""
    models, texts = pair(kind, **MODELS[kind]), prompts(1, 50, 7, 23, 2, 16, 9)
    pool = {"page_size": 4, "max_batch_tokens": 16, "max_requests_per_batch": 5}
    assert together(models[1], texts, 12, **pool) == alone(models[0], texts, 12)
    assert count("captured_calls") > count("captures") > 0
    assert warnings_in(caplog) == []


@pytest.mark.parametrize("backend", ["xla", "interpreter"])
def test_other_back_ends(configure, backend):
    configure(backend=backend)
    models, texts = pair(), prompts(5, 9)
    assert together(models[1], texts, 3) == alone(models[0], texts, 3)


def test_a_pool_too_small_for_all_at_once():
    models, texts = pair(), prompts(20, 21, 22, 23)
    assert together(models[1], texts, 20, page_size=4, num_blocks=24) == alone(models[0], texts, 20)


def test_shared_prompts_and_several_replies_to_one():
    models, (start, *ends) = pair(), prompts(700, 3, 4, 9)
    texts = [start + end for end in ends]
    twice = {"do_sample": True, "top_k": 1, "num_return_sequences": 2}
    wanted = [reply for reply in alone(models[0], texts, 5) for _ in range(2)]
    assert together(models[1], texts, 5, twice) == wanted


def test_a_quantized_model_and_its_log_probabilities():
    models, texts = [lazuli.quantize(model) for model in pair()], prompts(4, 11)
    how = hf.GenerationConfig(max_new_tokens=4, eos_token_id=-1)
    config = hf.ContinuousBatchingConfig(num_blocks=4, return_logprobs=True, max_batch_tokens=64)
    wanted, got = (list(model.generate_batch(texts, how, config).values()) for model in models)
    assert [x.generated_tokens for x in got] == [x.generated_tokens for x in wanted]
    assert_same(*(torch.tensor([x.logprobs for x in side]) for side in (got, wanted)), 2e-2)


def test_the_pool_takes_memory_as_it_is_used_and_then_stays_level():
    models = pair(head_dim=64)
    token_bytes, held = 2 * 2 * 2 * 64 * 4, []
    how = hf.GenerationConfig(max_new_tokens=3, eos_token_id=-1)
    lazuli.sync()
    before = torch.lazuli.memory_allocated()
    with models[1].continuous_batching_context_manager(how) as manager:
        assert isinstance(manager, Manager)
        for texts in [prompts(10), prompts(*[600] * 3), *(prompts(300, 300) for _ in range(8))]:
            names = manager.add_requests(texts)
            replies = {x.request_id: x for x in (manager.get_result(timeout=60) for _ in texts)}
            assert [replies[name].generated_tokens for name in names] == alone(models[0], texts, 3)
            held.append((torch.lazuli.memory_allocated() - before) / token_bytes)
    assert held[0] < 1500 < held[1]
    assert max(held) < 2600


def test_a_weight_that_changes_between_two_batches():
    models, texts = pair(), prompts(5, 6)
    for _ in range(2):
        assert together(models[1], texts, 6) == alone(models[0], texts, 6)
        for model in models:
            model.model.norm.weight = torch.nn.Parameter(-model.model.norm.weight)


def test_a_window_that_only_the_cache_knows_is_not_paged():
    """Such a model reads a whole prompt, and forgets all but its window afterwards."""
    model = pair("moshi", sliding_window=6, ffn_dim=48)[1]
    assert "different windows" in why_not_paged(model)


def test_other_attention_gets_transformers_own_and_says_so(caplog):
    models, texts = pair(attn_implementation="eager"), prompts(5, 9)
    assert together(models[1], texts, 3, num_blocks=4) == alone(models[0], texts, 3)
    assert "copies the keys of LlamaForCausalLM at each step" in caplog.text
