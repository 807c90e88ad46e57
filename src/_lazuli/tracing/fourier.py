"""ATen's three Fourier transforms, a dimension at a time. Complex numbers are pairs of floats."""

import contextlib
import enum
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from _lazuli.fx.operators import aten
from _lazuli.tracing.assertions import assertion
from _lazuli.tracing.routines import blank, call_routine


class _Kind(enum.IntEnum):  # As in csrc/package/routines.h.
    FORWARD, INVERSE, FROM_REAL, TO_REAL = range(4)


def _along(x: Tensor, dim: int, kind: _Kind, points: Any) -> Tensor:
    place = -1 if kind == _Kind.FROM_REAL else -2
    rows = x.movedim(dim, place)
    tail = {_Kind.FROM_REAL: [points // 2 + 1, 2], _Kind.TO_REAL: [points]}.get(kind, [points, 2])
    result = blank(x, [*rows.shape[:place], *tail])
    sizes = [math.prod(rows.shape[:place]), points, x.element_size(), int(kind)]
    call_routine("fourier", sizes, [rows], [result])
    return result.movedim(-len(tail), dim)


def _complex(pairs: Tensor, dims: Sequence[int], kind: _Kind) -> Tensor:
    for dim in dims:
        pairs = _along(pairs, dim, kind, pairs.shape[dim])
    return pairs


def _scaled(x: Tensor, normalization: int, sizes: Sequence[Any]) -> Tensor:
    points = math.prod(sizes)
    return (
        x * (1 / (points if normalization == 2 else torch.sym_sqrt(points))) if normalization else x
    )


def _c2c(x: Tensor, dims: Sequence[int], normalization: int, forward: bool) -> Tensor:
    pairs = _complex(torch.view_as_real(x), dims, _Kind.FORWARD if forward else _Kind.INVERSE)
    return torch.view_as_complex(_scaled(pairs, normalization, [x.shape[d] for d in dims]).clone())


def _r2c(x: Tensor, dims: Sequence[int], normalization: int, onesided: bool) -> Tensor:
    if not onesided:
        whole = torch.view_as_complex(torch.stack([x, torch.zeros_like(x)], -1))
        return _c2c(whole, dims, normalization, True)
    pairs = _along(x, dims[-1], _Kind.FROM_REAL, x.shape[dims[-1]])
    pairs = _complex(pairs, dims[:-1], _Kind.FORWARD)
    return torch.view_as_complex(_scaled(pairs, normalization, [x.shape[d] for d in dims]))


def _c2r(x: Tensor, dims: Sequence[int], normalization: int, points: Any) -> Tensor:
    pairs = torch.view_as_real(x).narrow(dims[-1], 0, points // 2 + 1)
    real = _along(_complex(pairs, dims[:-1], _Kind.INVERSE), dims[-1], _Kind.TO_REAL, points)
    return _scaled(real, normalization, [real.shape[d] for d in dims])


def _frequencies(
    is_half: bool, n: int, d: float = 1.0, dtype: Any = None, **options: Any
) -> Tensor:
    steps = torch.arange(n // 2 + 1 if is_half else n, device=options.get("device"))
    steps = steps if is_half else torch.where(steps < (n + 1) // 2, steps, steps - n)
    return steps.to(dtype or torch.get_default_dtype()) * (1 / (n * d))


class _EnvelopeIsChecked(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is not aten.equal.default:
            return op(*args, **kwargs or {})
        assertion(args[0] != args[1], "the windows do not overlap everywhere")
        return False


class CheckedIstft(TorchFunctionMode):
    """ATen's `istft` asks the host whether its windows leave a gap. That becomes a check."""

    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_istft = op in (torch.istft, Tensor.istft, aten.istft.default)
        with _EnvelopeIsChecked() if is_istft else contextlib.nullcontext():
            return op(*args, **kwargs or {})


FOURIER: dict[Any, Any] = {
    aten._fft_c2c.default: _c2c,
    aten._fft_r2c.default: _r2c,
    aten._fft_c2r.default: _c2r,
    aten.fft_fftfreq.default: functools.partial(_frequencies, False),
    aten.fft_rfftfreq.default: functools.partial(_frequencies, True),
}
