"""The sweep: a model of each common family of timm and Transformers, in inference and training."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
import transformers as hf

from _lazuli.bench.workloads import Batch, Builder, Step, Wrap, inference, tokens, training

_TRAINED = """resnet50 resnext50_32x4d efficientnet_b0 mobilenetv3_large_100 regnety_008 densenet121
    convnext_tiny swin_tiny_patch4_window7_224 beit_base_patch16_224"""
_OTHERS = """vgg11 inception_v3 mobilenetv2_100 ghostnet_100 repvgg_a2 res2net50_26w_4s dla34
    tf_efficientnetv2_s nfnet_l0 vit_small_patch16_224 deit3_small_patch16_224 mixer_b16_224
    poolformer_s12 mobilevit_s levit_128 maxvit_tiny_rw_224 pvt_v2_b1 xcit_tiny_12_p16_224"""

_SMOL_LM = hf.LlamaConfig(
    hidden_size=576,
    intermediate_size=1536,
    num_hidden_layers=30,
    num_attention_heads=9,
    num_key_value_heads=3,
    vocab_size=49152,
    tie_word_embeddings=True,
    use_cache=False,
)
# Each is a class, its configuration and the size of its batch of tokens.
_TRANSFORMERS = {
    "smollm2_135m": (hf.AutoModelForCausalLM, _SMOL_LM, (2, 256)),
    "gpt2": (hf.AutoModelForCausalLM, hf.GPT2Config(use_cache=False), (1, 512)),
    "distilbert": (hf.AutoModelForMaskedLM, hf.DistilBertConfig(), (4, 128)),
    "bert_base": (hf.AutoModelForMaskedLM, hf.BertConfig(), (4, 128)),
    "t5_small": (hf.AutoModelForSeq2SeqLM, hf.T5Config(decoder_start_token_id=0), (2, 256)),
}


class _Classifier(torch.nn.Module):
    """A model of timm's, called as those of Transformers are."""

    def __init__(self, name: str) -> None:
        super().__init__()
        import timm

        self.model = timm.create_model(name)

    def images(self, count: int) -> torch.Tensor:
        return torch.randn(count, *self.model.default_cfg["input_size"])

    def forward(self, pixel_values: torch.Tensor, labels: torch.Tensor | None = None) -> Any:
        logits = self.model(pixel_values)
        if labels is None:
            return (logits,)
        return hf.modeling_outputs.ImageClassifierOutput(loss=F.cross_entropy(logits, labels))


def _timm_inference(name: str, device: str, wrap: Wrap) -> Step:
    model = _Classifier(name)
    # Random weights with default batch-norm statistics give vanishing outputs.
    for module in model.modules():
        if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
            module.momentum = 1.0
    with torch.no_grad():
        model.train()(model.images(4))
    return inference(model, {"pixel_values": model.images(1)}, device, wrap)


def _timm_training(name: str, device: str, wrap: Wrap) -> Step:
    model = _Classifier(name)
    batch = {"pixel_values": model.images(4), "labels": torch.randint(1000, (4,))}
    optimizer = functools.partial(torch.optim.SGD, lr=1e-5, momentum=0.9)
    return training(model, batch, optimizer, device, wrap)


def _language_model(name: str) -> tuple[Any, Batch]:
    kind, config, size = _TRANSFORMERS[name]
    return kind.from_config(config), tokens(*size)


def _language_inference(name: str, device: str, wrap: Wrap) -> Step:
    model, batch = _language_model(name)
    if model.config.is_encoder_decoder:
        batch["decoder_input_ids"] = batch["input_ids"]
    return inference(model, batch, device, wrap)


def _language_training(name: str, device: str, wrap: Wrap) -> Step:
    model, batch = _language_model(name)
    optimizer = functools.partial(torch.optim.AdamW, lr=1e-5)
    return training(model, batch | {"labels": batch["input_ids"]}, optimizer, device, wrap)


FAMILIES: dict[str, Builder] = {
    f"{library}/{name}_{ending}": functools.partial(build, name)
    for library, names, ending, build in (
        ("timm", _TRAINED.split() + _OTHERS.split(), "infer", _timm_inference),
        ("timm", _TRAINED.split(), "train", _timm_training),
        ("hf", list(_TRANSFORMERS), "infer", _language_inference),
        ("hf", list(_TRANSFORMERS), "train", _language_training),
    )
    for name in names
}
