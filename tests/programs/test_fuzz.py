"""A seeded sample of the fuzzer, and proofs that its judge tells errors from rounding."""

import pytest
import torch

from support import fuzzer
from support.compare import WIDTHS
from support.fuzzer import data
from support.fuzzer.program import Inputs, Program
from support.fuzzer.rounding import Reference


@pytest.mark.parametrize("bits", WIDTHS)
def test_random_programs_match_eager(bits, configure):
    configure(vector_bits=bits)
    assert fuzzer.reports("aliasing", range(bits, bits + 120)) == []
    assert fuzzer.reports("network", range(bits, bits + 10)) == []


@pytest.mark.parametrize("kind", fuzzer.KINDS)
def test_compiled_random_programs_match_eager(kind):
    assert fuzzer.reports(kind, range(2), "compiled") == []


def test_captured_random_programs_match_eager():
    assert fuzzer.reports("aliasing", range(40), "captured") == []
    assert fuzzer.reports("network", range(4), "captured") == []


@pytest.mark.parametrize("backend", ["aten", "interpreter"])
def test_the_references_match_eager(backend, configure):
    configure(backend=backend)
    assert fuzzer.reports("aliasing", range(60)) == []


def test_shrinking_keeps_only_the_lines_that_matter():
    assert fuzzer.shrink(list("abcdef"), lambda lines: {"b", "e"} <= set(lines)) == ["b", "e"]


def judged(line, dtype=torch.float32, trains=False, **sources):
    """The judge of a program of one line, and eager's results."""
    inputs = Inputs()
    inputs.sources.update(sources)
    program = Program([f"x0 = {line}"], inputs, dtype, trains)
    eager = {name: x.detach() for name, x in next(program.runs(program.function())).items()}
    return Reference(program, eager), eager


@pytest.mark.parametrize("distribution", ["scale=1", "scale=1e-25", "outlier=-1e9"])
def test_the_judge_sees_a_small_error_in_any_data(distribution):
    reference, eager = judged("w0 / 3", w0=f"normal([1000], 0, {distribution})")
    right, place = eager["x0"], torch.tensor(5)
    assert reference.difference({"x0": reference.program.operands["w0"] * (1 / 3)}) is None
    assert reference.difference({"x0": right + right.abs().median() / 100}).startswith("x0 has")
    assert reference.difference({"x0": right.index_fill(0, place, torch.nan)})
    assert "1 of 1000" in reference.difference({"x0": right.index_fill(0, place, right[6])})


def lose_the_last(x):
    """The last element that is of the usual size."""
    sizes = x.flatten().abs()
    x.view(-1)[(sizes >= sizes[sizes > 0].median()).nonzero()[-1]] = 0


FAULTS = {
    "the last element is lost": lose_the_last,
    "a vector's tail is not stored": lambda x: x[-1, -1, :, -3:].zero_(),
    "an edge repeats its neighbour": lambda x: x[0, 0, 0].copy_(x[0, 0, 1]),
    "an edge is added twice": lambda x: x[-1, 0, :, 0].mul_(2),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "line",
    [
        "F.relu(w0 * 1.1 + 1)",
        "F.conv2d(w0, w1, padding=1).relu()",
        "F.max_pool2d(F.conv2d(w0, w1, padding=1), 2, ceil_mode=True)",
        "w0.tanh() - (w0 * 1.1).amax(1, keepdim=True).clamp(-1, 0.5)",
    ],
)
def test_the_judge_finds_wrong_tails_and_edges(line, dtype):
    sources = {"w0": "normal([2, 6, 27, 35], 0)", "w1": "normal([5, 6, 3, 3], 1, 0.15)"}
    reference, eager = judged(line, dtype, trains=True, **sources)
    program = reference.program
    ours = next(program.runs(program.function(), "lazuli"))
    assert reference.difference(ours) is None
    for name in ("x0", "w0.grad"):
        for fault, plant in FAULTS.items():
            planted = eager[name].clone(memory_format=torch.contiguous_format)
            plant(planted)
            assert (reference.difference(eager | {name: planted}) or "").startswith(name), fault


def test_a_kink_excuses_only_the_values_that_rounding_can_carry_across():
    line = "(w0 * 1.1 - s1).relu()"
    sources = {"w0": "torch.ones(100)", "s1": "1.1 - (torch.arange(100) != 7) / 1000"}
    reference, eager = judged(line, trains=True, **sources)
    slopes = torch.full((100,), 1.1) * data.normal((100,), seed=0)
    for slope in (0, slopes[7]):
        grad = slopes.index_fill(0, torch.tensor(7), slope)
        assert reference.difference(eager | {"w0.grad": grad}) is None
    grad = slopes.index_fill(0, torch.tensor(8), 0)
    assert "[8] is 0" in reference.difference(eager | {"w0.grad": grad})


def test_an_exact_tie_is_no_excuse():
    reference, eager = judged("F.max_pool1d(w0.relu(), 2)", trains=True, w0="torch.ones(3, 4, 2)")
    assert reference.difference(eager | {"w0.grad": eager["w0.grad"].flip(2)})
