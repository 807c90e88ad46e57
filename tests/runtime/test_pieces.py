"""A step is planned in pieces, so a new shape costs by what has changed."""

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

import lazuli
from _lazuli import _C
from support.compare import (
    assert_same,
    check_on_device,
    compile_with_lazuli,
    count,
    cutting_every,
)


@pytest.fixture(autouse=True)
def nothing_is_compiled_yet():
    _C.clear_trace_cache()


def llama(layers):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = hf.LlamaConfig(vocab_size=99, num_hidden_layers=layers, num_key_value_heads=2, **sizes)
    return hf.LlamaForCausalLM(config).eval()


def planned_by(work):
    """The calls of the pieces that had to be planned."""
    lazuli.sync()
    lazuli.metrics.reset()
    work()
    lazuli.sync()
    return count("pieces_planned")


@pytest.mark.parametrize("front_end", ["device", "captured", "compiled"])
@torch.no_grad()
def test_equal_layers_are_planned_once(front_end):
    def pieces(layers):
        _C.clear_trace_cache()
        model, tokens = llama(layers), torch.randint(99, (1, 13))
        wanted = model(tokens).logits
        device = "cpu" if front_end == "compiled" else "lazuli"
        wrap = {"captured": lazuli.capture, "compiled": compile_with_lazuli}.get(front_end)
        model.to(device)

        def run(tokens):
            return model(tokens, use_cache=False).logits

        run = wrap(run) if wrap else run
        return planned_by(lambda: assert_same(run(tokens.to(device)), wanted))

    assert pieces(4) == pieces(8)
    assert count("pieces_reused") >= 5


def test_so_are_their_gradients():
    def pieces(layers):
        _C.clear_trace_cache()
        model, tokens = llama(layers).to("lazuli"), torch.randint(99, (2, 13)).to("lazuli")
        return planned_by(lambda: model(tokens, labels=tokens).loss.backward())

    assert pieces(4) == pieces(8)


def test_a_random_box_does_not_plan_the_network_again():
    layers = [nn.Sequential(nn.Conv2d(n, n + 8, 3), nn.ReLU()) for n in (3, 11, 19)]
    model = nn.Sequential(*layers).to("lazuli")

    def step(height, width):
        x = torch.randn(4, 3, 16, 16).to("lazuli")
        x[..., 2:height, 3:width] = x.flip(0)[..., 2:height, 3:width]
        model.zero_grad()
        model(x).square().mean().backward()

    planned_by(lambda: step(7, 9))
    assert planned_by(lambda: step(12, 5)) == count("pieces_reused") == 1


@torch.no_grad()
def test_a_growing_cache_plans_only_its_attention_again():
    def program(device):
        model, cache, logits = llama(4).to(device), hf.DynamicCache(), []
        for token in range(6):
            lazuli.metrics.reset()
            tokens = torch.tensor([[token]], device=device)
            logits.append(model(tokens, past_key_values=cache).logits.cpu())
        return logits

    check_on_device(program)
    assert count("pieces_planned") <= 2 < count("pieces_reused")


def test_bits_do_not_depend_on_what_ran_before():
    model, tokens = llama(4).to("lazuli"), torch.randint(99, (2, 21)).to("lazuli")

    def step(tokens):
        model.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        return [parameter.grad.cpu() for parameter in model.parameters()]

    first = step(tokens)
    _C.clear_trace_cache()
    step(tokens[:1]), step(tokens[:, :9])
    for _ in range(3):
        assert_same(step(tokens), first, 0)


def test_equal_turns_with_other_numbers_and_offsets():
    def program(device):
        x, weights = (torch.randn(size).double().to(device) for size in [(8, 16), (12, 16, 16)])
        lazuli.metrics.reset()
        for turn, weight in enumerate(weights):
            x = F.layer_norm((x @ weight).abs().pow(1 + turn % 3) * (turn + 0.5), [16])
            x = (x @ weight.T).tanh()
        return x

    check_on_device(program, 1e-6)
    assert count("pieces_reused") > 0


@pytest.mark.parametrize("calls", [1, 2, 3])
def test_a_failure_in_a_later_piece_applies_no_write_twice(calls):
    table, total = torch.arange(4.0).to("lazuli"), torch.zeros(4).to("lazuli")
    with cutting_every(calls):
        total += table
        doubled = total * 2
        total *= 3
        picked = table[(doubled + 1).long()]
        total += 100
        with pytest.raises(IndexError):
            lazuli.sync()
    assert (total.tolist(), doubled.tolist()) == ([0, 3, 6, 9], [0, 2, 4, 6])
    with pytest.raises(IndexError):
        picked.tolist()
