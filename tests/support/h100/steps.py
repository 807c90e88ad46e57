"""Steps as StableHLO for an H100: three beside the same written in JAX, and whole models."""

import collections
import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import torch
import torch.nn.functional as F
import transformers as hf
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from torch import nn

import lazuli
from _lazuli import _C
from _lazuli.bench import workloads
from _lazuli.xla import pjrt


def pending(*tensors):
    """It never runs: the tensors are gone when the step ends."""
    return lazuli.ir(*tensors, format="stablehlo", platform="cuda")


def gradients(model, x):
    model, x = model.to("lazuli"), x.to("lazuli").requires_grad_()
    return pending(*torch.autograd.grad(model(x).float().square().sum(), [x, *model.parameters()]))


def from_jax(function, *arguments):
    pretended = {
        "should_export_dbias": lambda *_: False,  # A mask needs no gradient.
        "check_cudnn_version": lambda: 92000,
        "check_compute_capability": lambda wanted: wanted in ("8.0", "9.0"),
        "is_cuda_compute_capability_equal": lambda wanted: wanted == "9.0",
    }
    with mock.patch.multiple(cudnn, **pretended):
        return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


def beside_jax(model, x, loss):
    dtype = str(x.dtype).removeprefix("torch.")
    *weights, given = (jax.ShapeDtypeStruct(t.shape, dtype) for t in (*model.parameters(), x))
    return gradients(model, x), from_jax(jax.grad(loss, (0, 1)), weights, given)


def layer():
    """A causal transformer layer in bf16, forward and backward."""
    b, s, d, h = 4, 2048, 1024, 16

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.n1, self.n2 = nn.LayerNorm(d), nn.LayerNorm(d)
            self.qkv, self.out = nn.Linear(d, 3 * d), nn.Linear(d, d)
            self.up, self.down = nn.Linear(d, 4 * d), nn.Linear(4 * d, d)

        def forward(self, x):
            q, k, v = (
                t.view(b, s, h, -1).transpose(1, 2) for t in self.qkv(self.n1(x)).split(d, -1)
            )
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + self.out(y.transpose(1, 2).reshape(b, s, d))
            return x + self.down(F.gelu(self.up(self.n2(x)), approximate="tanh"))

    def norm(x, weight, bias):
        return (jax.nn.standardize(x.astype("float32")) * weight + bias).astype("bfloat16")

    def loss(p, x):
        parts = jnp.split(norm(x, p[0], p[1]) @ p[4].T + p[5], 3, -1)
        q, k, v = (t.reshape(b, s, h, -1) for t in parts)
        y = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn")
        x = x + y.reshape(x.shape) @ p[6].T + p[7]
        x = x + jax.nn.gelu(norm(x, p[2], p[3]) @ p[8].T + p[9]) @ p[10].T + p[11]
        return jnp.square(x.astype("float32")).sum()

    return beside_jax(Layer().bfloat16(), torch.zeros(b, s, d).bfloat16(), loss)


def conv():
    """Two convolutions with batch norm, the second with a stride, forward and backward."""

    def loss(p, x):
        for stride, (w, gain, bias) in ((1, p[:3]), (2, p[3:])):
            x = jax.lax.conv_general_dilated(x, w, (stride, stride), [(1, 1)] * 2)
            x = jax.nn.standardize(x, (0, 2, 3)) * gain[:, None, None] + bias[:, None, None]
            x = jax.nn.relu(x)
        return jnp.square(x).sum()

    blocks = (
        nn.Sequential(nn.Conv2d(64, out, 3, stride, 1, bias=False), nn.BatchNorm2d(out), nn.ReLU())
        for out, stride in ((64, 1), (128, 2))
    )
    return beside_jax(nn.Sequential(*blocks), torch.zeros(32, 64, 56, 56), loss)


@torch.no_grad()
def int8():
    """One row by a quantized matrix."""

    def product(codes, scales, x):
        return ((codes * scales).reshape(4096, -1) * x).sum(1)

    model = nn.Sequential(nn.Linear(4096, 4096, bias=False))
    lazuli.quantize(model, "int8", progress=False).to("lazuli")
    shapes = ((4096, 128, 32), "int8"), ((4096, 128, 1), "float32"), ((4096,), "float32")
    ours = pending(model(torch.zeros(1, 4096).to("lazuli")))
    return ours, from_jax(product, *(jax.ShapeDtypeStruct(*each) for each in shapes))


BESIDE_JAX = {step.__name__: step for step in (layer, conv, int8)}


def llama_bf16_train(device, wrap):
    batch = workloads.tokens(2, 512)
    model = workloads.small_llama().bfloat16()
    model.config.use_cache = False
    batch["labels"] = batch["input_ids"]
    return workloads.training(model, batch, torch.optim.AdamW, device, wrap)


def vit_bf16_train(device, wrap):
    sizes = {"hidden_size": 384, "num_attention_heads": 6, "intermediate_size": 1536}
    model = hf.ViTForImageClassification(hf.ViTConfig(num_hidden_layers=4, num_labels=100, **sizes))
    batch = {"pixel_values": torch.randn(4, 3, 224, 224).bfloat16(), "labels": torch.arange(4)}
    return workloads.training(model.bfloat16(), batch, torch.optim.AdamW, device, wrap)


MODELS = workloads.WORKLOADS | {each.__name__: each for each in (llama_bf16_train, vit_bf16_train)}


class _Seen(Exception):
    pass


@contextlib.contextmanager
def as_on_cuda():
    """XLA's CPU client is given the programs for a GPU."""
    before, lazuli.config.backend = lazuli.config.backend, "xla"
    _C.clear_trace_cache()
    _C.assume_platform("cuda")
    try:
        yield
    finally:
        _C.assume_platform("")
        _C.clear_trace_cache()
        lazuli.config.backend = before


def steady_step(name):
    """Of a model; in generation, that of a token."""
    is_generation, texts = name.endswith("_generate"), collections.deque(maxlen=1)
    step = MODELS[name]("lazuli", workloads.captured if is_generation else lambda f: f)
    compile = pjrt.compile

    def noting(text):
        # Generation has to run on, and compiles its token last of all that is large.
        if not is_generation or "dot_general" in text:
            texts.append(text)
        if not is_generation:
            raise _Seen
        return compile(text)

    step(), lazuli.sync()
    patched = mock.patch.multiple(pjrt, compile=noting, disagreement=lambda *_: "")
    with as_on_cuda(), patched, contextlib.suppress(_Seen):
        step().cpu()
    lazuli.sync()
    return texts[0]
