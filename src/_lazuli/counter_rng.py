"""Random operators on a counter-based RNG, for the setting `draws = "counter"`.

The CPU's generator gives one key to each call, and the rest is ordinary arithmetic, which runs
wherever the step does. The device and torch.compile share these functions, and so their numbers.
"""

import contextvars
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Generator, Tensor
from torch._ops import OpOverload

from _lazuli import _C
from _lazuli.callbacks import hidden_from_dynamo

aten = torch.ops.aten

_making_key = contextvars.ContextVar("making_key", default=False)


def _key(generator: Generator | None) -> Tensor:
    if generator is not None and generator.device.type != "cpu":
        twin = Generator().set_state(generator.get_state())
        key = _key(twin)
        generator.set_state(twin.get_state())
        return key
    token = _making_key.set(True)
    try:
        # A replay has to make a new one.
        device = "lazuli" if _C.is_capturing() else "cpu"
        return torch.randint(2**63 - 1, (), device=device, generator=generator)
    finally:
        _making_key.reset(token)


def _shifted(h: Tensor, bits: int) -> Tensor:
    return (h >> bits) & ((1 << (64 - bits)) - 1)


def _bits(like: Tensor, generator: Generator | None) -> Tensor:
    return _C.hash_positions(like, _key(generator))


def _digits(dtype: torch.dtype) -> int:
    return 1 - round(math.log2(torch.finfo(dtype).eps))


def _fraction(
    like: Tensor, generator: Generator | None, dtype: torch.dtype | None = None
) -> Tensor:
    """In [0, 1), with as many digits as `dtype` has, in the type that arithmetic is done in."""
    wide = torch.promote_types(like.dtype, torch.float32)
    digits = _digits(dtype or wide)
    return _shifted(_bits(like, generator), 64 - digits).to(wide) * 2.0**-digits


def _inner_fraction(like: Tensor, generator: Generator | None) -> Tensor:
    """In (0, 1), so that its logarithm is neither 0 nor infinite."""
    u = _fraction(like, generator)
    return u.clamp_min(torch.finfo(u.dtype).eps / 4)


def _checked(x: Tensor, is_valid: Tensor) -> Tensor:
    """`x`, by way of an index that fails the step unless all of it is valid."""
    place = is_valid.all().logical_not().long().view(1)
    return x * x.new_ones(1).index_select(0, place).view(())


def uniform(x: Tensor, low: Any = 0, high: Any = 1, *, generator: Any = None) -> Tensor:
    value = (_fraction(x, generator, x.dtype) * (high - low) + low).to(x.dtype)
    return torch.where(value == high, low, value)  # Rounding can reach the open end.


def normal(x: Tensor, mean: Any = 0, std: Any = 1, *, generator: Any = None) -> Tensor:
    radius = (-2 * _inner_fraction(x, generator).log()).sqrt()
    return radius * (_fraction(x, generator) * math.tau).cos() * std + mean


def log_normal(x: Tensor, mean: Any = 1, std: Any = 2, *, generator: Any = None) -> Tensor:
    return normal(x, mean, std, generator=generator).exp()


def exponential(x: Tensor, lambd: Any = 1, *, generator: Any = None) -> Tensor:
    return _inner_fraction(x, generator).log() / -lambd


def cauchy(x: Tensor, median: Any = 0, sigma: Any = 1, *, generator: Any = None) -> Tensor:
    return ((_inner_fraction(x, generator) - 0.5) * math.pi).tan() * sigma + median


def geometric(x: Tensor, p: float, *, generator: Any = None) -> Tensor:
    return (_inner_fraction(x, generator).log() / math.log1p(-p)).ceil()


def bernoulli(x: Tensor, p: Any = 0.5, *, generator: Any = None) -> Tensor:
    if torch.is_tensor(p):
        p = p.to(x.device)
        p = _checked(p, (p >= 0) & (p <= 1))
    return _fraction(x, generator) < p


def integers(x: Tensor, low: int, high: int | None, *, generator: Any = None) -> Tensor:
    if high is None:
        whole = x.dtype != torch.bool and not x.is_floating_point()
        high = 1 + (torch.iinfo(x.dtype).max if whole else 1)
        high = 2 ** _digits(x.dtype) + 1 if x.is_floating_point() else high
    bits, span = _bits(x, generator), high - low
    if span < 2**63:
        return _shifted(bits, 1) % span + low
    # More than half of all words are in range. Folding the others in keeps each within the ends.
    return torch.where((bits >= low) & (bits <= high - 1), bits, _shifted(bits, 1) + low)


def integers_below(x: Tensor, high: int | None = None, *, generator: Any = None) -> Tensor:
    return integers(x, 0, high, generator=generator)


def permutation(x: Tensor, *, generator: Any = None) -> Tensor:
    return _bits(x, generator).argsort()


def multinomial(
    weights: Tensor, count: int, replacement: bool = False, *, generator: Any = None
) -> Tensor:
    if not replacement or count == 1:
        scores = weights / exponential(weights, generator=generator)
        chosen = scores.argmax(-1, keepdim=True) if count == 1 else scores.topk(count).indices
    else:
        sums = weights.double().cumsum(-1)
        points = _fraction(sums.new_empty((*sums.shape[:-1], count)), generator) * sums[..., -1:]
        chosen = torch.searchsorted(sums, points, right=True).clamp_max(sums.size(-1) - 1)
    # As an index, a row of weights that are no distribution fails the step.
    valid = ((weights >= 0) & weights.isfinite()).all(-1, True) & (weights > 0).any(-1, True)
    places = torch.arange(weights.size(-1), device=weights.device)
    return places[torch.where(valid, chosen, weights.size(-1))]


_IN_PLACE: dict[OpOverload, Callable[..., Tensor]] = {
    aten.uniform_.default: uniform,
    aten.normal_.default: normal,
    aten.log_normal_.default: log_normal,
    aten.exponential_.default: exponential,
    aten.cauchy_.default: cauchy,
    aten.geometric_.default: geometric,
    aten.bernoulli_.float: bernoulli,
    aten.bernoulli_.Tensor: bernoulli,
    aten.random_.default: integers_below,
    aten.random_.to: integers_below,
    getattr(aten.random_, "from"): integers,
}


def _raise_as_eager(op: OpOverload, args: Sequence[Any]) -> None:
    """On a miniature, for the errors that numbers and types cause."""

    def small(x: Tensor) -> Tensor:
        return torch.ones([min(size, 1) for size in x.shape], dtype=x.dtype, device="cpu")

    op(*(small(x) if torch.is_tensor(x) else x for x in args), generator=Generator())


@hidden_from_dynamo
def _fill(op: OpOverload, x: Tensor, *args: Any, generator: Any = None) -> Tensor:
    _raise_as_eager(op, (x, *args))
    return x.copy_(_IN_PLACE[op](x, *args, generator=generator))


def _normal_around(mean: Any, std: Any, *, generator: Any = None) -> Tensor:
    if torch.is_tensor(std):
        std = _checked(std, std >= 0)
    like = mean + std
    return normal(like, mean, std, generator=generator).to(like.dtype)


@hidden_from_dynamo
def _checked_normal(op: OpOverload, *args: Any, generator: Any = None) -> Tensor:
    _raise_as_eager(op, args)
    return _normal_around(*args, generator=generator)


@hidden_from_dynamo
def _checked_multinomial(weights: Tensor, *args: Any, generator: Any = None) -> Tensor:
    rows = [min(size, 1) for size in weights.shape[:-1]]
    miniature = torch.ones((*rows, *weights.shape[-1:]), dtype=weights.dtype, device="cpu")
    torch.multinomial(miniature, *args, generator=Generator())
    return multinomial(weights, *args, generator=generator)


@hidden_from_dynamo
def _randperm_into(count: int, *, generator: Any, out: Tensor) -> Tensor:
    torch._check(count >= 0, lambda: f"n must be non-negative, got {count}")
    return out.resize_(count).copy_(permutation(out, generator=generator))


_NORMALS = (aten.normal.Tensor_float, aten.normal.float_Tensor, aten.normal.Tensor_Tensor)


@functools.cache
def serve_the_device() -> torch.library.Library:
    """Defines the twins that the recorder calls in place of ATen's operators."""
    twins: dict[OpOverload, Callable[..., Tensor]] = {
        **{op: functools.partial(_fill, op) for op in _IN_PLACE},
        **{op: functools.partial(_checked_normal, op) for op in _NORMALS},
        aten.multinomial.default: _checked_multinomial,
        aten.randperm.generator_out: _randperm_into,
    }
    library = torch.library.Library("lazuli_counter", "DEF")
    for op, function in twins.items():
        library.define(str(op._schema).removeprefix("aten::"))
        name = op.name().removeprefix("aten::")
        library.impl(name, function, "CompositeImplicitAutograd")
    return library


def _like(sampler: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def apply(x: Tensor, *args: Any, generator: Any = None, **options: Any) -> Tensor:
        x = torch.empty_like(x, **options)
        return aten.copy(x, sampler(x, *args, generator=generator))

    return apply


def _sized(
    sampler: Callable[..., Tensor], dtype: torch.dtype | None = None
) -> Callable[..., Tensor]:
    def apply(*args: Any, generator: Any = None, **options: Any) -> Tensor:
        options.setdefault("dtype", dtype)
        x = torch.empty(args[-1], **options)
        return sampler(x, *args[:-1], generator=generator).to(x.dtype)

    return apply


def _if_chosen(rule: Callable[..., Tensor]) -> Callable[..., Any]:
    def apply(*args: Any, **kwargs: Any) -> Any:
        types = [kwargs.get("dtype"), *(x.dtype for x in args if torch.is_tensor(x))]
        is_complex = any(dtype is not None and dtype.is_complex for dtype in types)
        if not _C.draws_by_counter() or _making_key.get() or is_complex:
            return NotImplemented
        return rule(*args, **kwargs)

    return apply


def decompositions() -> dict[OpOverload, Callable[..., Any]]:
    """For the functional operators that torch.compile traces."""
    rules: dict[OpOverload, Callable[..., Tensor]] = {
        aten.rand.default: _sized(uniform),
        aten.randn.default: _sized(normal),
        aten.randint.default: _sized(integers_below, torch.int64),
        aten.randint.low: _sized(integers, torch.int64),
        aten.randperm.default: _sized(permutation, torch.int64),
        aten.rand_like.default: _like(uniform),
        aten.randn_like.default: _like(normal),
        aten.randint_like.default: _like(integers_below),
        aten.randint_like.low_dtype: _like(integers),
        aten.uniform.default: _like(uniform),
        aten.normal_functional.default: _like(normal),
        aten.log_normal.default: _like(log_normal),
        aten.exponential.default: _like(exponential),
        aten.cauchy.default: _like(cauchy),
        aten.geometric.default: _like(geometric),
        aten.bernoulli.default: lambda p, **kwargs: _like(bernoulli)(p, p, **kwargs),
        aten.bernoulli.p: _like(bernoulli),
        aten.bernoulli.Tensor: _like(bernoulli),
        aten.random.default: _like(integers_below),
        aten.random.to: _like(integers_below),
        getattr(aten.random, "from"): _like(integers),
        aten.multinomial.default: multinomial,
        **dict.fromkeys(_NORMALS, _normal_around),
    }
    return {op: _if_chosen(rule) for op, rule in rules.items()}
