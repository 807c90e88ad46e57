"""One small Llama, in Transformers and in JAX, and the usual ways to shard it."""

import torch
import transformers

import lazuli

HEADS, KEY_HEADS, WIDTH, LAYERS, WORDS, RATE = 16, 8, 128, 2, 256, 1e-3
# The mesh's data and model axes, and whether the data axis splits the weights too.
SCHEMES = {
    "data": ((8, 1), False),
    "fully sharded": ((8, 1), True),
    "tensor": ((1, 8), False),
    "mixed": ((2, 4), True),
}
BATCH = ("data", None)


def new_model(attention="sdpa"):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=WORDS,
        hidden_size=WIDTH,
        intermediate_size=2 * WIDTH,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        num_key_value_heads=KEY_HEADS,
        use_cache=False,
        attn_implementation=attention,
    )
    return transformers.LlamaForCausalLM(config)


def new_optimizer(model):
    # With the default epsilon, the rounding of a tiny gradient decides the size of its step.
    return torch.optim.AdamW(model.parameters(), RATE, eps=1e-4)


def batches(count):
    return torch.randint(WORDS, (count, 16, 12), generator=torch.Generator().manual_seed(1))


def mesh_of(scheme):
    return lazuli.Mesh(SCHEMES[scheme][0], ("data", "model"))


def spec_of(name, scheme):
    """Megatron's columns and rows, with the other dimension over the data axis."""
    data = "data" if SCHEMES[scheme][1] else None
    if "norm" in name:
        return (data,)
    return (data, "model") if "o_proj" in name or "down_proj" in name else ("model", data)


def shard_model(model, scheme):
    mesh = mesh_of(scheme)
    for name, parameter in model.named_parameters():
        lazuli.shard(parameter, mesh, spec_of(name, scheme))

    def keep_the_batch_split(module, args):
        return (lazuli.shard(args[0], mesh, BATCH), *args[1:])

    for module in (*model.model.layers, model.model.norm):
        module.register_forward_pre_hook(keep_the_batch_split)
    return mesh


def learn(model, optimizer, tokens):
    optimizer.zero_grad()
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    return loss.detach()


def jax_step(model, scheme):
    """The optimized HLO of the same training step, and its loss on the first batch."""
    import jax
    import jax.numpy as jnp
    import numpy as np
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    mesh = Mesh(np.reshape(jax.devices(), SCHEMES[scheme][0]), ("data", "model"))

    def on(*spec):
        return NamedSharding(mesh, PartitionSpec(*spec))

    def norm(x, weight):
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight

    def rotated(x):
        half = x.shape[-1] // 2
        angles = jnp.arange(x.shape[1])[:, None, None] * 1e4 ** -(
            jnp.arange(2 * half) % half / half
        )
        turned = jnp.concatenate([-x[..., half:], x[..., :half]], -1)
        return x * jnp.cos(angles) + turned * jnp.sin(angles)

    def layer(x, w):
        x = jax.lax.with_sharding_constraint(x, on(*BATCH))
        h = norm(x, w("input_layernorm"))
        q, k, v = (
            (h @ w(f"self_attn.{part}_proj").T).reshape(*x.shape[:2], -1, WIDTH // HEADS)
            for part in "qkv"
        )
        h = jax.nn.dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        x = x + h.reshape(x.shape) @ w("self_attn.o_proj").T
        h = norm(x, w("post_attention_layernorm"))
        h = jax.nn.silu(h @ w("mlp.gate_proj").T) * (h @ w("mlp.up_proj").T)
        return x + h @ w("mlp.down_proj").T

    def loss_of(weights, tokens):
        x = weights["model.embed_tokens.weight"][tokens]
        for i in range(LAYERS):
            x = layer(x, lambda name, i=i: weights[f"model.layers.{i}.{name}.weight"])
        x = norm(jax.lax.with_sharding_constraint(x, on(*BATCH)), weights["model.norm.weight"])
        logs = jax.nn.log_softmax(x @ weights["lm_head.weight"].T)
        labels = jnp.pad(tokens[:, 1:, None], ((0, 0), (0, 1), (0, 0)), constant_values=-100)
        counts = labels != -100
        picked = jnp.take_along_axis(logs, jnp.where(counts, labels, 0), -1)
        return -jnp.where(counts, picked, 0).sum() / counts.sum()

    def step(state, tokens):
        weights, means, squares = state
        loss, grads = jax.value_and_grad(loss_of)(weights, tokens)
        means = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, means, grads)
        squares = jax.tree.map(lambda s, g: 0.999 * s + 0.001 * g * g, squares, grads)
        weights = jax.tree.map(
            lambda w, m, s: w * (1 - RATE / 100) - RATE * m / (jnp.sqrt(s) + 1e-4),
            *(weights, means, squares),
        )
        return (weights, means, squares), loss

    arrays = {name: value.detach().numpy() for name, value in model.named_parameters()}
    shardings = {name: on(*spec_of(name, scheme)) for name in arrays}
    state = (jax.device_put(arrays, shardings),) * 3
    tokens = jax.device_put(batches(1)[0].int().numpy(), on(*BATCH))
    compiled = jax.jit(step, out_shardings=((shardings,) * 3, on())).lower(state, tokens).compile()
    return compiled.as_text(), float(compiled(state, tokens)[1])
