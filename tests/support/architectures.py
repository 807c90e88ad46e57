"""Shrinks each of Transformers' causal language models to a toy, and compares it with eager.

PYTHONPATH=tests python -m support.architectures [MODEL_TYPE ...]
"""

import collections
import copy
import sys
import warnings

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import lazuli
from _lazuli.generation.cache import cache_name, can_rewind, why_unsupported
from _lazuli.generation.inputs import have_fixed_shapes
from _lazuli.serving.manager import why_not_paged

# The names under which configurations hold each size. Widths keep rows aligned to 16 bytes, as the
# experts' grouped product demands.
_SIZES = {
    32: "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size embedding_dim d_embed "
    "word_embed_proj_dim attention_hidden_size lru_width input_embedding_size "
    "output_embedding_size",
    48: "intermediate_size ffn_dim d_ff n_inner d_inner dff decoder_ffn_dim encoder_ffn_dim "
    "ffn_hidden_size intermediate_size_mlp dense_intermediate_size feed_forward_size",
    16: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "moe_shared_expert_intermediate_size expert_ffn_hidden_size kv_lora_rank q_lora_rank "
    "hidden_size_per_layer_input",
    8: "head_dim d_head kv_channels v_head_dim qk_nope_head_dim qk_rope_head_dim rotary_dim "
    "attention_head_size linear_key_head_dim linear_value_head_dim mamba_d_state state_size "
    "ssm_state_size mamba_chunk_size chunk_size mamba_d_head mamba_head_dim mamba_n_heads "
    "mamba_num_heads global_head_dim index_head_dim linear_head_dim swa_head_dim",
    6: "sliding_window attention_chunk_size",
    4: "num_attention_heads num_key_value_heads n_head n_heads num_heads decoder_attention_heads "
    "encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads num_experts "
    "num_local_experts n_routed_experts moe_num_experts linear_num_key_heads "
    "linear_num_value_heads index_n_heads linear_num_heads swa_num_attention_heads "
    "swa_num_key_value_heads",
    2: "n_shared_experts num_experts_per_tok moe_k moe_topk",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace bos_token_id "
    "decoder_start_token_id",
    0: "pad_token_id num_kv_shared_layers",
    128: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
}
_TOY = {name: size for size, names in _SIZES.items() for name in names.split()}
# Some configurations leave these unset, and their models then fail.
_NEEDED = "head_dim num_key_value_heads num_experts_per_tok n_routed_experts n_shared_experts"
_DEPTHS = "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers"
# What a model's own rules ask for beyond that.
_MORE = {
    "mamba2": {"num_heads": 8},
    "falcon_h1": {"mamba_d_ssm": 64},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "bamba": {"attn_layer_indices": [1]},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}
    },
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "kimi_linear": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mimo_v2_flash": {"head_dim": 24, "num_key_value_heads": 2},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 8,
        "indexer_budget": 4,
        "indexer_compress_ratio": 2,
    },
    "reformer": {
        "axial_pos_embds": False,
        "attn_layers": ["local", "lsh"],
        "hash_seed": 0,
        # It seeds its dropout from the system, so that no two runs agree.
        "hidden_dropout_prob": 0.0,
        "local_attention_probs_dropout_prob": 0.0,
    },
    "zamba": {
        "num_hidden_layers": 2,
        "layers_block_type": ["hybrid", "hybrid"],
        "attention_hidden_size": 64,
        "attention_head_dim": 16,
    },
    "zamba2": {"attention_hidden_size": 64, "attention_head_dim": 16, "kv_channels": 8},
    "zaya": {"num_experts_per_tok": 1},
    "xmod": {"default_language": "en_XX"},
}
# A model with more has sizes under names that are not listed above, and would take minutes.
_MOST_PARAMETERS = 20_000_000
_TOLERANCE = 1e-4


class NoToy(Exception):
    """The model cannot be shrunk, or its toy fails in eager."""


def _settings(config):
    """Toy sizes for a configuration and for those inside it, with one layer of each kind."""
    held = vars(config)
    settings = {name: size for name, size in _TOY.items() if isinstance(held.get(name), int)}
    settings |= {name: _TOY[name] for name in _NEEDED.split() if held.get(name, 0) is None}
    kinds = held.get("layer_types") or held.get("layers_block_type") or []
    kept = sorted({0, 1, *(kinds.index(kind) for kind in kinds)})
    for depth in (name for name in _DEPTHS.split() if isinstance(held.get(name), int)):
        settings[depth] = len(kept)
        for name, value in held.items():
            if isinstance(value, list) and len(value) == held[depth] > kept[-1]:
                settings[name] = [value[layer] for layer in kept]
    for name, value in held.items():
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = type(value)(**_settings(value))
    if "is_decoder" in held:
        settings["is_decoder"] = True
    return settings | _MORE.get(config.model_type, {})


def toy(kind, task=transformers.AutoModelForCausalLM):
    build = task.from_config
    settings = _settings(transformers.AutoConfig.for_model(kind))
    config = transformers.AutoConfig.for_model(kind, **settings)
    with torch.device("meta"):
        parameters = build(copy.deepcopy(config)).num_parameters()
    if parameters > _MOST_PARAMETERS:
        raise ValueError(f"{parameters:,} parameters are left")
    torch.manual_seed(0)
    return build(config, dtype=torch.float32)


def _results(model, device):
    model = copy.deepcopy(model).to(device).train()
    ids = (torch.arange(16) * 37 % 96 + 3).view(2, 8).to(device)
    torch.manual_seed(0)
    loss = model(input_ids=ids, labels=ids).loss
    loss.backward()
    gradients = [p.grad.cpu().flatten() for p in model.parameters() if p.grad is not None]
    results = {"loss": loss.detach().cpu(), "gradients": torch.cat(gradients)}
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    captured = {"custom_generate": lazuli.generate} if device == "lazuli" else {}
    for loop, how in (("plain", {}), ("captured", captured)):
        generated = model.eval().generate(ids, max_new_tokens=4, **options, **how)
        results[f"{loop} logits"] = torch.stack(generated.logits).cpu()
        results[f"{loop} tokens"] = generated.sequences.cpu()
    # Only a turn that does not return its cache leaves it for the next.
    chat = model.generate(ids, max_new_tokens=3, do_sample=False, **captured)
    chat = torch.cat([chat, ids[:, :3]], 1)
    generated = model.generate(chat, max_new_tokens=2, **options, **captured)
    results["second turn's logits"] = torch.stack(generated.logits).cpu()
    return results


def check_decoding(model):
    """Beams, drafts and continuous batching, for a cache of keys and values alone."""
    ids, ours = (torch.arange(13) * 37 % 96 + 3)[None], copy.deepcopy(model.eval()).to("lazuli")
    options = {"do_sample": False, "max_new_tokens": 5, "eos_token_id": -1, "pad_token_id": 0}
    options |= {"output_logits": True, "return_dict_in_generate": True}

    def compare(wanted, **how):
        got = ours.generate(ids.to("lazuli"), custom_generate=lazuli.generate, **options, **how)
        logits = torch.stack(wanted.logits)
        atol = _TOLERANCE * logits.nan_to_num(0, 0, 0).abs().max().item()
        torch.testing.assert_close(torch.stack(got.logits).cpu(), logits, rtol=0, atol=atol)

    greedy = model.generate(ids, **options)
    cache = cache_name(greedy) and greedy[cache_name(greedy)]
    if not cache or why_unsupported(cache) or not can_rewind(cache):
        return
    compare(model.generate(ids, num_beams=2, **options), num_beams=2)
    if model._can_compile_fullgraph and have_fixed_shapes(ours, {cache_name(greedy): cache}):
        compare(greedy, assistant_model=copy.deepcopy(ours))
    if not why_not_paged(ours):
        how = transformers.GenerationConfig(max_new_tokens=5, eos_token_id=-1)
        pool = transformers.ContinuousBatchingConfig(page_size=4, return_logprobs=True)
        reply, _ = ours.generate_batch([ids[0].tolist(), [5, 6]], how, pool).values()
        wanted = torch.cat(greedy.logits).log_softmax(-1).amax(-1)
        torch.testing.assert_close(torch.tensor(reply.logprobs), wanted, rtol=0, atol=_TOLERANCE)


def check(kind):
    """Raises if the loss, the gradients or any text differs, or if anything falls back."""
    try:
        model = toy(kind)
        wanted = _results(model, "cpu")
    except Exception as error:
        raise NoToy(f"{type(error).__name__}: {error}") from error
    lazuli.metrics.reset()
    for name, got in _results(model, "lazuli").items():
        scale = wanted[name].nan_to_num(0, 0, 0).abs().max().item() * got.is_floating_point()
        torch.testing.assert_close(
            {name: got}, {name: wanted[name]}, rtol=0, atol=_TOLERANCE * scale
        )
    check_decoding(model)
    assert lazuli.metrics.fallbacks() == {}, f"fell back: {lazuli.metrics.fallbacks()}"


def verdict_on(kind):
    try:
        check(kind)
    except NoToy as error:
        return "no toy", str(error)
    except Exception as error:
        return "FAILED", f"{type(error).__name__}: {error}"
    return "same", ""


def sweep(names, judge):
    """Prints the verdict and the reason that `judge` gives for each. Returns the exit status."""
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    tally = collections.Counter()
    for name in names:
        verdict, reason = judge(name)
        tally[verdict] += 1
        print(f"{name:<40}{verdict:<8}{' '.join(reason.split())[:300]}", flush=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in tally.items()))
    return int(tally["FAILED"] > 0 or tally["same"] == 0)


def main(kinds):
    return sweep(kinds or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, verdict_on)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
