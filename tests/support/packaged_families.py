"""Packages a small model of each family of Transformers and of timm, and compares it with eager.

PYTHONPATH=tests python -m support.packaged_families [decoder:TYPE | encoder:TYPE | timm:MODULE ...]
"""

import contextlib
import functools
import pathlib
import sys
import tempfile

import torch
import transformers
from torch.export import Dim
from transformers.models.auto import modeling_auto

import lazuli
from support import architectures
from support.compare import assert_same

_IDS = (torch.arange(48) * 37 % 96 + 3).view(3, 16)
_MOST_PARAMETERS = 40_000_000


@contextlib.contextmanager
def _in_eager():
    try:
        yield
    except Exception as error:
        raise architectures.NoToy(f"{type(error).__name__}: {error}") from error


def _decoder(kind, path):
    texts = [_IDS[0, :count] for count in (9, 10, 16)]
    with _in_eager():
        model = architectures.toy(kind).eval()
        wanted = [model(input_ids=text[None]).logits[0, -1] for text in texts]
    lazuli.package_language_model(model, path, context=16)
    assert_same(list(map(lazuli.load(path).logits, texts)), wanted)


def _encoder(kind, path):
    def encode(ids, mask):
        return model(input_ids=ids, attention_mask=mask).logits

    calls = [(ids, (ids > 20).long()) for ids in (_IDS[:2, :9], _IDS, _IDS[:2, :7])]
    with _in_eager():
        model = architectures.toy(kind, transformers.AutoModelForMaskedLM).eval()
        wanted = [encode(*call) for call in calls]
    shapes = [{0: Dim("batch", min=2, max=3), 1: Dim("length", min=7, max=16)}] * 2
    lazuli.package(encode, calls[:1], path, dynamic_shapes=shapes)
    assert_same([lazuli.load(path)(*call) for call in calls], wanted)


def _timm(module, path):
    import timm

    @functools.cache
    def parameters(name):
        with torch.device("meta"):
            return sum(p.numel() for p in timm.create_model(name).parameters())

    with _in_eager():
        names = timm.list_models(module=module)
        small = [n for n in names if any(s in n for s in ("tiny", "small", "nano", "atto", "b0"))]
        name = min((small or names)[:3], key=parameters)
        if parameters(name) > _MOST_PARAMETERS:
            raise ValueError(f"{name} has {parameters(name):,} parameters")
        model = timm.create_model(name).eval()
        x = torch.randn(3, *model.pretrained_cfg["input_size"])
        wanted = model(x)  # It also fills the caches that some models keep.
    lazuli.package(model, [(x[:2],)], path, dynamic_shapes=[{0: Dim("batch", min=2, max=4)}])
    assert_same(lazuli.load(path)(x), wanted, 1e-3)


def families():
    import timm

    return [
        *(f"decoder:{kind}" for kind in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
        *(f"encoder:{kind}" for kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
        *(f"timm:{module}" for module in timm.list_modules()),
    ]


@torch.no_grad()
def verdict_on(family):
    source, kind = family.split(":")
    torch.manual_seed(0)
    try:
        with tempfile.TemporaryDirectory() as folder:
            check = {"decoder": _decoder, "encoder": _encoder, "timm": _timm}[source]
            check(kind, pathlib.Path(folder, "model.lazuli"))
    except architectures.NoToy as error:
        return "no toy", str(error)
    except Exception as error:
        is_refusal = str(error).startswith(("cannot package", "expected a decoder"))
        return "refused" if is_refusal else "FAILED", f"{type(error).__name__}: {error}"
    return "same", ""


def main(chosen):
    return architectures.sweep(chosen or families(), verdict_on)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
