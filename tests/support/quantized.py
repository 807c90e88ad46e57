"""Toy models to quantize, and a comparison that allows for the rounding of inputs."""

import torch
import transformers as hf
from torch import nn

from _lazuli.quantization.matrix import QuantizedMatrix

_SIZES = {
    "vocab_size": 96,
    "hidden_size": 40,
    "intermediate_size": 72,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.1,
    "pad_token_id": 0,
}
_EXPERTS = _SIZES | {"num_local_experts": 4, "num_experts_per_tok": 2}
_TOYS = {
    "llama": _SIZES | {"tie_word_embeddings": True},
    "gemma": _SIZES,
    "gpt2": {"vocab_size": 96, "n_embd": 40, "n_layer": 1, "n_head": 4, "n_positions": 64},
    "mixtral": _EXPERTS,
    "gpt_oss": _EXPERTS | {"layer_types": ["full_attention"]},
    "t5": {"vocab_size": 96, "d_model": 40, "d_kv": 8, "d_ff": 72, "num_layers": 1, "num_heads": 2},
}
TOYS = list(_TOYS)
_TOYS["olmo"] = _SIZES  # Its norms have no parameters.


def toy(kind, auto=None, **settings):
    config = hf.AutoConfig.for_model(kind, **_TOYS[kind] | settings, decoder_start_token_id=0)
    auto = auto or (hf.AutoModelForSeq2SeqLM if kind == "t5" else hf.AutoModelForCausalLM)
    model = auto.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            nn.init.normal_(parameter, std=0.1)
    if model.can_generate():
        model.generation_config.update(eos_token_id=None, pad_token_id=0)
    return model


TOKENS = torch.arange(14).view(2, 7) * 13 % 93 + 3


def logits(model, tokens=TOKENS):
    tokens = tokens.to(model.device)
    more = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    return model(tokens, use_cache=False, **more)[0]


class Net(nn.Module):
    """With a tied head, and widths that no group divides."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(96, 37, padding_idx=0)
        self.body = nn.Sequential(nn.Linear(37, 75), nn.Tanh(), nn.Linear(75, 37, bias=False))
        self.head = nn.Linear(37, 96)
        self.head.weight = self.table.weight

    def forward(self, tokens):
        return self.head(self.body(self.table(tokens)))


def matrices(model):
    return {n: m for n, m in model.named_modules() if isinstance(m, QuantizedMatrix)}


def error_of(got, wanted):
    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
    got, wanted = got.detach().cpu().double(), wanted.detach().double()
    return float((got - wanted).norm() / wanted.norm())


def assert_alike(got, wanted):
    """A last bit may round a layer's input the other way. Its row, and those that attend to it,
    then differ by the noise of rounding. The other rows must not."""
    assert error_of(got, wanted) < 0.01
    if wanted.dim() > 1:
        rows = zip(got.cpu().flatten(0, -2), wanted.flatten(0, -2), strict=True)
        assert min(error_of(*pair) for pair in rows) < 1e-5
