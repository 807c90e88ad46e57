"""The workloads on which speed is judged: real architectures with seeded random weights.

Each builder takes a device and a `wrap` (identity, a capture, or torch.compile)
and returns `step`, which does one iteration and returns one tensor to check.
"""

import importlib
from collections.abc import Callable
from typing import Any, cast

import torch
import transformers as hf

from _lazuli.bench.contenders import captured

Step = Callable[[], torch.Tensor]
Wrap = Callable[[Any], Any]
Batch = dict[str, torch.Tensor]
Builder = Callable[[str, Wrap], Step]

WORKLOADS: dict[str, Builder] = {}


def workload(build: Builder) -> Builder:
    WORKLOADS[build.__name__] = build
    return build


def _as_it_is(function: Any) -> Any:
    return function


def _captures(wrap: Wrap) -> bool:
    """A capture holds a whole training step, and generation has a loop of its own for it."""
    return wrap is captured


def inference(model: Any, inputs: Batch, device: str, wrap: Wrap) -> Step:
    model = model.eval().to(device)
    inputs = {name: value.to(device) for name, value in inputs.items()}
    forward = wrap(lambda batch: model(**batch)[0])
    return torch.no_grad()(lambda: forward(inputs))


def training(model: Any, inputs: Batch, optimizer: Any, device: str, wrap: Wrap) -> Step:
    model = model.train().to(device)
    inputs = {name: value.to(device) for name, value in inputs.items()}
    optimizer = optimizer(model.parameters())
    whole, part = (wrap, _as_it_is) if _captures(wrap) else (_as_it_is, wrap)
    for group in optimizer.param_groups:
        if "capturable" in group:
            group["capturable"] = _captures(wrap)
    loss_of = part(lambda batch: model(**batch).loss)
    update = part(optimizer.step)

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        loss = loss_of(inputs)
        loss.backward()
        update()
        return loss.detach()

    return cast(Step, whole(step))


def generation(model: Any, device: str, wrap: Wrap) -> Step:
    model = model.eval().to(device)
    options = {"output_logits": True}
    if _captures(wrap):
        options["custom_generate"] = importlib.import_module("lazuli").generate
    else:
        model.forward = wrap(model.forward)
    prompt = torch.randint(3, 1000, (1, 16)).to(device)

    def step() -> torch.Tensor:
        result = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            do_sample=False,
            pad_token_id=0,
            min_new_tokens=32,
            max_new_tokens=32,
            return_dict_in_generate=True,
            **options,
        )
        return result.logits[-1]

    return step


def images(batch: int, side: int = 224) -> Batch:
    return {"pixel_values": torch.randn(batch, 3, side, side)}


def tokens(batch: int, length: int) -> Batch:
    return {"input_ids": torch.randint(3, 1000, (batch, length))}


def with_running_stats(model: Any) -> Any:
    """Random weights with default batch-norm statistics give vanishing outputs."""
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model.train()(**images(2))
    return model


def resnet18_config() -> Any:
    return hf.ResNetConfig(
        layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512], num_labels=1000
    )


@workload
def resnet50_infer(device: str, wrap: Wrap) -> Step:
    model = hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000))
    return inference(with_running_stats(model), images(1), device, wrap)


@workload
def mobilenet_v2_infer(device: str, wrap: Wrap) -> Step:
    model = hf.MobileNetV2ForImageClassification(hf.MobileNetV2Config(num_labels=1000))
    return inference(with_running_stats(model), images(1), device, wrap)


@workload
def bert_base_infer(device: str, wrap: Wrap) -> Step:
    return inference(hf.BertModel(hf.BertConfig()), tokens(1, 128), device, wrap)


@workload
def minilm_infer(device: str, wrap: Wrap) -> Step:
    config = hf.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
    return inference(hf.BertModel(config), tokens(1, 24), device, wrap)


@workload
def t5_generate(device: str, wrap: Wrap) -> Step:
    model = hf.T5ForConditionalGeneration(hf.T5Config(decoder_start_token_id=0))
    return generation(model, device, wrap)


def small_llama() -> Any:
    config = hf.LlamaConfig(
        hidden_size=288,
        intermediate_size=768,
        num_hidden_layers=6,
        num_attention_heads=6,
        num_key_value_heads=2,
        vocab_size=8192,
    )
    return hf.LlamaForCausalLM(config)


@workload
def llama_generate(device: str, wrap: Wrap) -> Step:
    return generation(small_llama(), device, wrap)


@workload
def resnet18_train(device: str, wrap: Wrap) -> Step:
    batch = images(4) | {"labels": torch.randint(0, 1000, (4,))}
    return training(
        hf.ResNetForImageClassification(resnet18_config()),
        batch,
        lambda p: torch.optim.SGD(p, lr=1e-4, momentum=0.9),
        device,
        wrap,
    )


def gpt_training(dropout: float, device: str, wrap: Wrap) -> Step:
    config = hf.GPT2Config(
        n_embd=256,
        n_layer=4,
        n_head=4,
        n_positions=128,
        vocab_size=4096,
        bos_token_id=0,
        eos_token_id=0,
        use_cache=False,
        resid_pdrop=dropout,
        embd_pdrop=dropout,
        attn_pdrop=dropout,
    )
    batch = tokens(4, 128)
    return training(
        hf.GPT2LMHeadModel(config),
        batch | {"labels": batch["input_ids"]},
        lambda p: torch.optim.AdamW(p, lr=1e-4),
        device,
        wrap,
    )


@workload
def gpt_train(device: str, wrap: Wrap) -> Step:
    return gpt_training(0.0, device, wrap)


@workload
def recurrent_loop(device: str, wrap: Wrap) -> Step:
    """A gated cell written out in Python over 32 steps: many small operators."""
    w, u = (torch.randn(64, 192).div(8).to(device) for _ in range(2))
    xs = torch.randn(32, 8, 64).to(device)

    def run(xs: torch.Tensor) -> torch.Tensor:
        h = torch.zeros_like(xs[0])
        for x in xs:
            xr, xz, xn = (x @ w).chunk(3, dim=1)
            hr, hz, hn = (h @ u).chunk(3, dim=1)
            z = torch.sigmoid(xz + hz)
            h = (1 - z) * torch.tanh(xn + torch.sigmoid(xr + hr) * hn) + z * h
        return h

    run = wrap(run)
    return lambda: run(xs)


@workload
def heat_stencil(device: str, wrap: Wrap) -> Step:
    """Reaction-diffusion on a grid, written with slices and in-place updates."""
    start = torch.rand(1024, 1024).to(device)

    def run(grid: torch.Tensor) -> torch.Tensor:
        grid = grid.clone()
        for _ in range(8):
            inner = grid[1:-1, 1:-1]
            around = grid[:-2, 1:-1] + grid[2:, 1:-1] + grid[1:-1, :-2] + grid[1:-1, 2:]
            inner += 0.2 * (around - 4 * inner) + 0.05 * inner * (1 - inner)
        return grid

    run = wrap(run)
    return lambda: run(start)
