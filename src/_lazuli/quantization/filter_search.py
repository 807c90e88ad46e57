"""Chooses a convolution's codes, scales and block from what its input has been."""

import torch
from torch import Tensor

from _lazuli.quantization.calibration import Channels
from _lazuli.quantization.convolution import BLOCKS, Layout
from _lazuli.quantization.filter import QuantizedFilter, like_signed_sums

# A channel that was nearly silent may not stay so. Its range is at least this share of the widest.
_LEAST_RANGE = 1 / 4
# Larger blocks are faster, and make the weights coarser. This is the error that they may cause.
_MOST_ERROR = 0.03
# Of the largest sum of a half: the bounds that are tried.
_SHARES = (1, 0.92, 0.84, 0.76, 0.68)
_TINY = 1e-30


def _factors_and_zero(seen: Channels) -> tuple[Tensor, int]:
    """The input's range and the weights' share each channel's size evenly, as in SmoothQuant."""
    below, above = (-seen.least).clamp(min=0), seen.greatest.clamp(min=0)
    size = below.maximum(above)
    shares = (size / size.max().clamp(min=_TINY)).sqrt().clamp(min=_LEAST_RANGE)
    low, high = float((below / shares).max()), float((above / shares).max())
    if low + high < _TINY:
        return torch.ones_like(shares), 0
    zero = min(max(2 * round(127.5 * low / (low + high)), 2 if low > 0 else 0), 254)
    return 1 / (shares * max(low / max(zero, 1), high / (255 - zero))), zero


def _in_steps(rows: Tensor, block: int) -> tuple[Tensor, Tensor]:
    """The scales of [outputs, taps, channels], and what to round so that the blocks' bound holds.

    A row's few largest halves are shrunk if that spares the others more than it costs them.
    """
    limit = 128 - block  # Each of a half's bytes may be rounded up by a half.
    halves = rows.view(len(rows), -1, block, 2, 2).transpose(2, 3).flatten(3)
    largest = halves.abs().amax((1, 2, 3), keepdim=True).clamp(min=_TINY)
    sides = torch.stack([halves, -halves]).div_(largest).clamp_(min=0)
    sums, squares = sides.sum(-1, keepdim=True), sides.square().sum(-1, keepdim=True)
    whole = sums.amax((0, 2, 3), keepdim=True).clamp(min=1)

    def kept(bound: Tensor) -> Tensor:
        return bound / sums.maximum(bound)

    def loss(bound: Tensor) -> Tensor:
        shrinking = (squares * (1 - kept(bound)).square()).sum((0, 2, 3), keepdim=True)
        return shrinking + rows[0].numel() * (bound / limit).square() / 12

    bounds = [whole * share for share in _SHARES]
    best = torch.stack(bounds).gather(0, torch.stack([*map(loss, bounds)]).argmin(0, True))[0]
    positive, negative = sides * (kept(best) * (limit / best))
    steps = (positive - negative).unflatten(3, (block, 2)).transpose(2, 3).reshape(rows.shape)
    return largest.flatten() * best.flatten() / limit, steps


def _rounded(steps: Tensor) -> Tensor:
    """Of [outputs, taps, channels]. Neighbouring positions hold much the same values, so the taps
    of a channel keep their sum: those nearest to a tie are rounded the other way, as in SQuant."""
    codes = steps.round()
    if steps.shape[1] == 1:
        return codes
    missing = (steps - codes).sum(1, keepdim=True).round()
    ranks = ((codes - steps) * missing.sign()).argsort(1).argsort(1)
    return codes + (ranks < missing.abs()) * missing.sign()


def _within_bound(codes: Tensor, steps: Tensor, block: int) -> Tensor:
    """A half that exceeds it gets the nearest codes, which never do."""
    halves, nearest = (x.view(len(x), -1, block, 2, 2) for x in (codes, steps.round()))
    return halves.where(like_signed_sums(halves) <= 128, nearest).view_as(codes)


def search_filter(weight: Tensor, groups: int, seen: Channels) -> QuantizedFilter:
    """Of a finite filter on the CPU. Its offsets make up for the zero, and for no other bias."""
    layout = Layout(weight.shape[1] * groups, len(weight), groups)
    factors, zero = _factors_and_zero(seen)
    factors = factors.float()
    channels = weight.shape[1]
    padding = 0, 0 if layout.is_depthwise else -channels % 8
    rows = weight.float().flatten(2).mT / layout.for_each_output(factors)[:, None]
    rows = torch.nn.functional.pad(rows, padding).contiguous()
    variance = layout.for_each_output(seen.variance.float() * factors.square())
    variance = torch.nn.functional.pad(variance, padding)[:, None]
    for block in [n for n in BLOCKS if rows.shape[-1] % (4 * n) == 0] or [1]:
        if layout.is_depthwise:
            scales = rows.abs().amax((1, 2)).clamp(min=_TINY) / 127
            codes = _rounded(rows / scales[:, None, None])
        else:
            scales, steps = _in_steps(rows, block)
            codes = _within_bound(_rounded(steps), steps, block)
        exact = rows / scales[:, None, None]
        noise, signal = ((x.square() * variance).sum((1, 2)) for x in (codes - exact, exact))
        if (noise / signal.clamp(min=_TINY)).median() <= _MOST_ERROR**2:
            break
    offsets = -zero * codes.sum((1, 2)) * scales
    words = layout.pack(codes[..., :channels].mT.reshape(weight.shape))
    numbers = torch.cat([factors, scales, offsets]).view(torch.int32)
    return QuantizedFilter(words, numbers, layout, zero, block, weight.dtype)


def corrected(filter: QuantizedFilter, bias: Tensor) -> QuantizedFilter:
    """With `bias` taken off each channel of its result."""
    factors, scales, offsets = filter.layout.parts(filter.numbers.cpu())
    numbers = torch.cat([factors, scales, offsets - bias.float()]).view(torch.int32)
    options = filter.layout, filter.zero, filter.block, filter.dtype
    return QuantizedFilter(filter.words.cpu().as_subclass(Tensor), numbers, *options)
