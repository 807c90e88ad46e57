"""Workloads that check whether a gain is general: other architectures, sizes and types."""

import functools
from typing import Any

import torch
import transformers as hf

from _lazuli.bench.workloads import (
    Builder,
    Step,
    Wrap,
    gpt_training,
    images,
    inference,
    resnet18_config,
    tokens,
    training,
    with_running_stats,
)
from _lazuli.settings import Config

MORE_WORKLOADS: dict[str, Builder] = {}


def extra(build: Builder) -> Builder:
    MORE_WORKLOADS[build.__name__] = build
    return build


def _minilm() -> Any:
    return hf.BertModel(hf.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536))


@extra
def vit_infer(device: str, wrap: Wrap) -> Step:
    config = hf.ViTConfig(hidden_size=384, num_attention_heads=6, intermediate_size=1536)
    return inference(hf.ViTModel(config), images(1), device, wrap)


@extra
def convnext_infer(device: str, wrap: Wrap) -> Step:
    model = hf.ConvNextForImageClassification(hf.ConvNextConfig(num_labels=1000))
    return inference(model, images(1), device, wrap)


@extra
def whisper_encoder_infer(device: str, wrap: Wrap) -> Step:
    encoder = hf.WhisperModel(hf.WhisperConfig()).encoder
    return inference(encoder, {"input_features": torch.randn(1, 80, 3000)}, device, wrap)


@extra
def minilm_pretrained_infer(device: str, wrap: Wrap) -> Step:
    """The twin of `minilm_infer`, with weights in a mapped file."""
    model = hf.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    return inference(model, tokens(1, 24), device, wrap)


@extra
def minilm_bf16_infer(device: str, wrap: Wrap) -> Step:
    return inference(_minilm().bfloat16(), tokens(1, 128), device, wrap)


@extra
def resnet18_batch16_infer(device: str, wrap: Wrap) -> Step:
    model = hf.ResNetForImageClassification(resnet18_config())
    return inference(with_running_stats(model), images(16), device, wrap)


@extra
def gpt_counter_dropout_train(device: str, wrap: Wrap) -> Step:
    """Its masks are not eager's, so its losses agree only roughly."""
    Config().dropout = "counter"
    return gpt_dropout_train(device, wrap)


@extra
def gpt_dropout_train(device: str, wrap: Wrap) -> Step:
    return gpt_training(0.1, device, wrap)


@extra
def large_llama_bf16_train(device: str, wrap: Wrap) -> Step:
    """420 million parameters on 8,192 tokens, which is for a GPU."""
    sizes: Any = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 8}
    heads: Any = {"num_attention_heads": 16, "num_key_value_heads": 4}
    model: Any = hf.LlamaForCausalLM(
        hf.LlamaConfig(vocab_size=16384, use_cache=False, **sizes, **heads)
    )
    batch = tokens(4, 2048)
    batch["labels"] = batch["input_ids"]
    optimizer = functools.partial(torch.optim.AdamW, lr=1e-5)
    return training(model.bfloat16(), batch, optimizer, device, wrap)
