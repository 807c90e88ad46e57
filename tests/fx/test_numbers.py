"""Numbers at and beyond the ends of a type fare as in eager, on both front ends."""

import pytest
import torch
import torch.nn.functional as F

from support.compare import check_compiled, check_on_device

OVERFLOWS = {
    "masked_fill": (torch.half, lambda x: x.masked_fill(x > 1, -1e9).softmax(0)),
    "fill_": (torch.uint8, lambda x: x.clone().fill_(300)),
    "index_fill": (torch.int8, lambda x: x.index_fill(0, x[:1].long(), -200)),
    "scatter": (torch.int16, lambda x: x.scatter(0, x[:1].long(), 2**20)),
    "pad": (torch.half, lambda x: F.pad(x, (1, 1), value=1e6)),
    "clamp": (torch.half, lambda x: x.clamp(max=1e6)),
    "alpha": (torch.int8, lambda x: x.add(x, alpha=1000)),
    "full_like": (torch.bfloat16, lambda x: torch.full_like(x, 1e39)),
    "where": (torch.half, lambda x: torch.where(x > 1, x, -1e9)),
    "float": (torch.float32, lambda x: x.masked_fill(x > 1, 1e39)),
    "int64": (torch.int64, lambda x: x.masked_fill(x > 1, 2**63)),
    "the largest": (torch.half, lambda x: x.masked_fill(x > 1, -65504.0) * 1e9),
}


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except RuntimeError as error:
        return "overflow" in str(error) and type(error)


@pytest.mark.parametrize("name", OVERFLOWS)
def test_a_number_that_overflows_its_type(name):
    dtype, function = OVERFLOWS[name]
    x = torch.arange(4).to(dtype)
    check_on_device(lambda device: outcome(function, x.to(device)))
    check_compiled(lambda compile: outcome(compile(function), x))


def test_a_changing_number_is_checked_at_each_value():
    def program(compile):
        run, x = compile(lambda x, n: x.masked_fill(x > 1, n)), torch.arange(4).byte()
        return [outcome(run, x, n) for n in (5, 200, 300, 7)]

    check_compiled(program)


def beyond_int64(x):
    hashed = ((x * 31 + 7) & 0xFFFFFFFFFFFFFFFF) * 0x9E3779B97F4A7C15 ^ 2**63
    scaled = x.double() * 2**63, x / (2**64 - 1), x.float().clamp(max=2**63), x.float() < 2**63
    return hashed, x.int() + (2**64 - 3), scaled, x.float().masked_fill(x > 2, 2**64 - 1)


def test_integers_from_two_to_the_63():
    x = torch.arange(-2, 5)
    check_on_device(lambda device: beyond_int64(x.to(device)))
    check_compiled(lambda compile: compile(beyond_int64)(x))


def test_a_changing_integer_may_pass_two_to_the_63():
    def program(compile):
        run, x = compile(lambda x, n: (x * n, x.double() * n)), torch.arange(-2, 5)
        return [run(x, n) for n in (5, 7, -1, 2**64 - 1, 2**63)]

    check_compiled(program)
