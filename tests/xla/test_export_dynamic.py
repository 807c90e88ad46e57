"""Exported programs with dynamic sizes, branches and loops."""

import io

import pytest
import torch
import transformers as hf
from torch import nn
from torch.export import Dim

from _lazuli.bench.workloads import with_running_stats
from _lazuli.export.program import export
from support.compare import assert_same
from support.exporting import check_exported, loaded, traced

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SMALL |= {"intermediate_size": 24, "vocab_size": 50, "max_position_embeddings": 20}


def tokens(batch, length):
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[-1, length // 2 + 1 :] = 0
    return [torch.randint(50, (batch, length)), mask]


class OnTokens(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model.eval()

    def forward(self, ids, mask):
        return self.model(input_ids=ids, attention_mask=mask)[0]


def bert():
    return hf.BertModel(hf.BertConfig(**SMALL))


def gpt2():
    return hf.GPT2LMHeadModel(hf.GPT2Config(**SMALL, use_cache=False))


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL, num_key_value_heads=1, use_cache=False))


@pytest.mark.long
@pytest.mark.parametrize("make", [bert, gpt2, llama])
def test_a_language_model_takes_any_batch_and_length(make):
    sizes = {0: Dim("batch"), 1: Dim("length", max=20)}
    calls = tokens(2, 7), tokens(1, 1), tokens(3, 20)
    check_exported(OnTokens(make()), *calls, shapes=(sizes, sizes))


@pytest.mark.long
def test_a_resnet_takes_any_batch_and_image():
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    model = with_running_stats(hf.ResNetForImageClassification(config)).eval()
    # PyTorch 2.11 traces a pooling only for sizes that leave the example's remainder.
    calls = [torch.randn(2, 3, 32, 40)], [torch.randn(1, 3, 19, 51)]
    check_exported(model, *calls, shapes=(dict.fromkeys([0, 2, 3], Dim.DYNAMIC),))


@pytest.mark.long
def test_a_vision_transformer_takes_any_batch():
    model = hf.ViTModel(hf.ViTConfig(**SMALL, image_size=16, patch_size=4)).eval()
    calls = [torch.randn(2, 3, 16, 16)], [torch.randn(1, 3, 16, 16)]
    check_exported(model, *calls, shapes=({0: Dim("batch")},))


def test_sizes_may_be_computed_and_used_as_numbers():
    def compute(x):
        n = x.shape[0]
        larger = nn.functional.interpolate(x[None, None], scale_factor=1.5, mode="linear")
        return x[n // 2 :] / n**0.5, torch.arange(n) % (n - 1), x.roll(-2), larger, 2 * n

    check_exported(compute, *([torch.randn(n)] for n in (8, 5, 13)), shapes=({0: Dim.DYNAMIC},))


def test_a_scaled_size_is_rounded_as_floats_round_it():
    def scale(x):
        return [x[: torch.sym_int(x.shape[0] * factor)] for factor in (0.7, 0.57, 1 / 3)]

    # 90 * 0.7 and 100 * 0.57 are just under 63 and 57, but 80 * 0.7 is 56.
    check_exported(scale, *([torch.randn(n)] for n in (80, 90, 100)), shapes=({0: Dim.DYNAMIC},))


def test_a_size_that_tracing_has_fixed_is_checked_as_a_fixed_one():
    run = loaded(lambda x: x + torch.ones(3), [torch.ones(3)], ({0: Dim.AUTO},))
    assert_same(run([torch.ones(3)]), [torch.full([3], 2.0)])
    with pytest.raises(ValueError, match="was exported for"):
        run([torch.ones(4)])


def test_a_cache_may_start_empty():
    def attend(past, new):
        keys = torch.cat([past, new])
        return (new @ keys.T).softmax(1) @ keys, keys

    calls = ([torch.randn(past, 4), torch.randn(new, 4)] for past, new in ((3, 2), (0, 5), (6, 1)))
    check_exported(attend, *calls, shapes=({0: Dim("past")}, {0: Dim("new")}))


def test_sizes_outside_a_range_or_a_relation_are_errors():
    n = Dim("n", min=2, max=6)
    inputs = torch.ones(3, 2), torch.ones(3), torch.ones(7)
    run = loaded(lambda x, y, z: x.T * y + z[1::2], inputs, ({0: n}, {0: n}, {0: 2 * n + 1}))
    for sizes, message in [
        (((1, 2), 1, 3), "n >= 2, but n = 1"),
        (((7, 2), 7, 15), "n <= 6, but n = 7"),
        (((4, 2), 1, 9), r"inputs_1.shape\[0\] == n"),
        (((4, 2), 4, 8), r"inputs_2.shape\[0\] == 2\*n \+ 1"),
        (((4, 3), 4, 9), "was exported for"),
    ]:
        with pytest.raises(ValueError, match=message):
            run(list(map(torch.ones, sizes)))


def saved_and_loaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file)


@pytest.mark.parametrize("carry", [lambda program: program, saved_and_loaded])
def test_what_tracing_assumed_is_checked(carry):
    def by_remainder(x):
        return x + 1 if x.shape[0] % 3 == 1 else x - 1

    run = export(carry(traced(by_remainder, [torch.ones(4)], ({0: Dim.AUTO},)))).load()
    assert_same(run([torch.ones(7)]), [by_remainder(torch.ones(7))])
    with pytest.raises(ValueError, match="the program needs"):
        run([torch.ones(5)])


@pytest.mark.parametrize("function", [lambda x: x.squeeze(0), lambda x: x[:2].sum(0)])
def test_a_size_of_1_gives_eagers_result_or_an_error(function):
    run, x = loaded(function, [torch.ones(4, 3)], ({0: Dim.AUTO},)), torch.randn(1, 3)
    try:
        assert_same(run([x]), [function(x)])
    except ValueError as error:
        assert "the program needs" in str(error)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)

    def forward(self, x):
        def by_size(x):
            return torch.cond(x.shape[0] > 3, self.layer, lambda x: x.flip(0), (x,))

        return torch.cond(x.sum() > 0, by_size, lambda x: x.cumsum(0), (x,))


def test_branches_follow_the_data_and_the_sizes():
    calls = [torch.rand(5, 3)], [torch.rand(2, 3)], [-torch.rand(4, 3)]
    check_exported(Gated(), *calls, shapes=({0: Dim("rows")},))


def halve_until_small(x):
    def halve(steps, x):
        return steps + 1, x / 2

    return torch.while_loop(lambda _, x: x.abs().max() > 1, halve, (torch.tensor(0), x))


def recur_over_rows(x):
    def step(i, state):
        row = i.item()
        torch._check(row >= 0)
        torch._check(row < x.shape[0])
        return i + 1, (state + x[row]).tanh()

    return torch.while_loop(lambda i, _: i < x.shape[0], step, (torch.tensor(0), x[0] * 0))


@pytest.mark.parametrize("function", [halve_until_small, recur_over_rows])
def test_a_loop_runs_as_often_as_in_eager(function):
    calls = [torch.randn(4, 3) * 50], [torch.rand(2, 3)], [torch.randn(7, 3) * 4]
    check_exported(function, *calls, shapes=({0: Dim("rows", min=1)},))


def test_a_view_as_a_narrower_or_wider_type():
    def function(x):
        return x.view(torch.int8), x.view(torch.int32), x.view(torch.int16).view(torch.float64)

    calls = [[torch.randn(rows, 4)] for rows in (3, 5)]
    check_exported(function, *calls, shapes=({0: torch.export.Dim.DYNAMIC},))


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_resizing_picks_eagers_formula_for_each_size(rank):
    linear = ["linear", "bilinear", "trilinear"][rank - 1]

    def resize(x):
        options = [{"mode": mode} for mode in ("nearest", "nearest-exact", linear)]
        options.append({"mode": linear, "align_corners": True})
        targets = {"scale_factor": 1.3}, {"scale_factor": 2.3}, {"size": 7}
        return [nn.functional.interpolate(x, **o, **t) for o in options for t in targets]

    # Sides that keep or double their length, and images on either side of eager's limit of 128.
    sides = [(10, 11, 5), (3, 4, 2), (3, 110, 7)]
    calls = [[torch.randn(1, 2, *sizes[:rank])] for sizes in sides]
    check_exported(resize, *calls, shapes=(dict.fromkeys(range(2, 2 + rank), Dim.DYNAMIC),))
    check_exported(resize, calls[1])


@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
def test_a_grid_reflects_about_a_side_of_one_pixel(mode):
    def warp(x, grid):
        return nn.functional.grid_sample(x, grid, mode, "reflection", align_corners=True)

    grid, sides = torch.randn(1, 3, 3, 2), {2: Dim.AUTO, 3: Dim.AUTO}
    run = loaded(warp, [torch.randn(1, 2, 4, 5), grid], (sides, {}))
    for size in [(6, 3), (1, 5), (4, 1), (1, 1)]:
        x = torch.randn(1, 2, *size)
        torch.testing.assert_close(run([x, grid])[0], warp(x, grid), rtol=0, atol=1e-5)
