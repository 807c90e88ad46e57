"""A Llama on eight devices, beside one CPU and beside JAX."""

import collections
import functools

import pytest
import torch.distributed.checkpoint as dcp

import lazuli
from _lazuli import _C
from _lazuli.xla import spmd
from support import sharded_llama as llama
from support.compare import assert_same, compile_with_lazuli, count

STEPS = 4


@functools.cache
def on_the_cpu():
    model = llama.new_model()
    optimizer = llama.new_optimizer(model)
    losses = [llama.learn(model, optimizer, tokens) for tokens in llama.batches(STEPS)]
    return losses, list(model.parameters())


def on_the_mesh(scheme, attention="sdpa"):
    model = llama.new_model(attention).to("lazuli")
    mesh = llama.shard_model(model, scheme)
    batches = [lazuli.shard(x.to("lazuli"), mesh, llama.BATCH) for x in llama.batches(STEPS)]
    return model, llama.new_optimizer(model), batches


def state_of(model, optimizer):
    for parameter in model.parameters():
        state = optimizer.state[parameter]
        for tensor in (parameter, parameter.grad, state["exp_avg"], state["exp_avg_sq"]):
            yield parameter, tensor


@pytest.mark.parametrize(
    ("scheme", "attention"), [*((name, "sdpa") for name in llama.SCHEMES), ("mixed", "eager")]
)
def test_a_scheme(scheme, attention):
    model, optimizer, batches = on_the_mesh(scheme, attention)
    losses = [llama.learn(model, optimizer, tokens) for tokens in batches[:2]]
    lazuli.metrics.reset()
    with lazuli.explain() as report:
        losses += [llama.learn(model, optimizer, tokens) for tokens in batches[2:]]
    assert (count("xla_programs"), count("xla_downloads"), count("traces_compiled")) == (2, 0, 0)
    for parameter, tensor in state_of(model, optimizer):
        assert lazuli.sharding(tensor) == lazuli.sharding(parameter)
    assert_same((losses, list(model.parameters())), on_the_cpu(), 1e-3)

    hlo, loss = llama.jax_step(llama.new_model(), scheme)
    assert loss == pytest.approx(losses[0].item(), 1e-5)
    theirs = collections.Counter(kind for kind, *_ in spmd.collectives_in(hlo))
    ours = collections.Counter(each.kind for each in report.collectives)
    assert 0 < ours.total() <= theirs.total(), (ours, theirs)


def test_full_sharding_holds_an_eighth_on_each_device():
    model, optimizer, batches = on_the_mesh("fully sharded")
    for tokens in batches[:2]:
        llama.learn(model, optimizer, tokens)
    for _, tensor in state_of(model, optimizer):
        shards = _C.array_of(tensor).addressable_shards
        assert [shard.data.nbytes for shard in shards] == [tensor.nbytes // 8] * 8
    lazuli.metrics.reset()
    model.lm_head.weight.cpu()
    assert count("xla_downloads") == 1  # The host had no copy.


@pytest.mark.parametrize("way", ["captured", "compiled"])
def test_other_front_ends(way):
    model, optimizer, batches = on_the_mesh("mixed")

    def backward(tokens):
        optimizer.zero_grad()
        loss = forward(tokens, labels=tokens).loss
        loss.backward()
        return loss.detach()

    forward = compile_with_lazuli(model) if way == "compiled" else model
    backward = lazuli.capture(backward) if way == "captured" else backward
    losses = [(backward(tokens), optimizer.step())[0] for tokens in batches]
    assert count("xla_downloads") == 0 and (way != "captured" or count("captured_calls") > 0)
    for parameter, tensor in state_of(model, optimizer):
        assert lazuli.sharding(tensor) == lazuli.sharding(parameter)
    assert_same((losses, list(model.parameters())), on_the_cpu(), 1e-3)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_training_goes_on_from_a_checkpoint_on_another_mesh(tmp_path):
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    def state(model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    model, optimizer, batches = on_the_mesh("fully sharded")
    losses = [llama.learn(model, optimizer, tokens) for tokens in batches[:2]]
    dcp.save(state(model, optimizer), checkpoint_id=tmp_path)
    saved = dcp.FileSystemReader(tmp_path).read_metadata().state_dict_metadata
    assert len(saved["model.lm_head.weight"].chunks) == 8

    model, optimizer, batches = on_the_mesh("mixed")
    dcp.load(loaded := state(model, optimizer), checkpoint_id=tmp_path)
    set_state_dict(
        model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
    )
    losses += [llama.learn(model, optimizer, tokens) for tokens in batches[2:]]
    assert lazuli.sharding(model.lm_head.weight).shard_shape == (llama.WORDS // 4, llama.WIDTH // 2)
    assert_same((losses, list(model.parameters())), on_the_cpu(), 1e-3)
