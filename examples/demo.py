"""Runs a ResNet and a transformer in eager and on the lazuli device. It downloads nothing."""

import copy
import statistics
import time
from typing import Any

import torch
import transformers as hf

import lazuli


def timed(model: Any, x: torch.Tensor) -> tuple[torch.Tensor, float]:
    start = time.perf_counter()
    output = model(x)[0].cpu()
    return output, time.perf_counter() - start


@torch.no_grad()
def race(name: str, model: Any, x: torch.Tensor) -> None:
    moved, there = copy.deepcopy(model.eval()).to("lazuli"), x.to("lazuli")
    got, first_step = timed(moved, there)
    wanted, _ = timed(model, x)
    error = (got - wanted).abs().max() / wanted.abs().max()
    pairs = [(timed(model, x)[1], timed(moved, there)[1]) for _ in range(15)]
    eager, ours = (statistics.median(times) * 1e3 for times in zip(*pairs, strict=True))
    print(
        f"{name}: differs from eager by {error:.0e} of the largest output; "
        f"first step {first_step:.2f} s; {ours:.1f} ms against {eager:.1f} ms, {eager / ours:.1f}x"
    )


if __name__ == "__main__":
    torch.manual_seed(0)
    resnet = hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000))
    race("ResNet-50", resnet, torch.randn(1, 3, 224, 224))
    race("BERT-base", hf.BertModel(hf.BertConfig()), torch.randint(1000, (1, 128)))
    print("fallbacks:", lazuli.metrics.fallbacks() or "none")
