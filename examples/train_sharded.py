"""Trains a small Llama on a mesh, with its weights split over all devices.

    CPU_NUM_DEVICES=8 python examples/train_sharded.py [FOLDER]
    CPU_NUM_DEVICES=4 torchrun --nproc-per-node 2 examples/train_sharded.py [FOLDER]

With a folder, it goes on from the checkpoint there, and leaves a new one.
"""

import os
import pathlib
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import lazuli

WORDS, BATCH, LENGTH, STEPS = 64, 16, 16, 30

lazuli.config.backend, lazuli.config.draws = "xla", "counter"
if "RANK" in os.environ:
    dist.init_process_group("lazuli")
rank, processes = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
mesh = lazuli.Mesh((2, -1), ("data", "model"))

config = transformers.LlamaConfig(
    vocab_size=WORDS, hidden_size=64, intermediate_size=128, num_hidden_layers=2, use_cache=False,
    num_attention_heads=8,
)  # fmt: skip
with torch.device("meta"):
    model = transformers.LlamaForCausalLM(config)
for name, weight in model.named_parameters():
    if weight.dim() == 2:
        leaves_a_block = "o_proj" in name or "down_proj" in name
        lazuli.shard(weight, mesh, ("data", "model") if leaves_a_block else ("model", "data"))
for layer in model.model.layers:
    layer.register_forward_pre_hook(lambda _, args: lazuli.shard(args[0], mesh, "data"))

torch.manual_seed(0)  # The same in each process.
model.to_empty(device="lazuli")
model.model.rotary_emb = type(model.model.rotary_emb)(config).to("lazuli")
for weight in model.parameters():
    torch.nn.init.normal_(weight, std=0.02) if weight.dim() == 2 else torch.nn.init.ones_(weight)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)


def state():
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


folder = pathlib.Path(sys.argv[1]) if len(sys.argv) > 1 else None
if folder and (folder / ".metadata").exists():
    dcp.load(saved := state(), checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
    )

data = torch.Generator().manual_seed(rank)
for step in range(STEPS):
    # The task is to count on from a random word.
    starts = torch.randint(WORDS, (BATCH // processes, 1), generator=data)
    tokens = lazuli.from_local((starts + torch.arange(LENGTH)) % WORDS, mesh, "data")
    optimizer.zero_grad()
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    if rank == 0 and step in (0, STEPS - 1):
        print(f"step {step}: loss {loss.item():.3f}")

if folder:
    dcp.save(state(), checkpoint_id=folder)
if rank == 0:
    print(lazuli.sharding(model.lm_head.weight).draw())
    print("fallbacks:", lazuli.metrics.fallbacks())
if dist.is_initialized():
    dist.destroy_process_group()
