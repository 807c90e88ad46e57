"""`lazuli::paged_attention`. Its CPU kernel is the definition that the generated one follows.

    query      [batch, heads, queries, features]
    key, value [batch or 1, key heads, rows, features]
    slots      [batch or 1, keys], int32: the row that each key lies in; by default, its own number
    first, end [batch or 1, queries or 1], int32: the keys that each query sees
    attn_mask  is added to the scores, and broadcasts to [batch, heads, queries, keys]

The result is [batch, queries, heads, features]. A query that sees nothing gets zeros. Values
outside a range need not be read, so they must be finite. There is no gradient.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)

_library = torch.library.Library("lazuli", "FRAGMENT")
_library.define(
    "paged_attention(Tensor query, Tensor key, Tensor value, Tensor? slots, Tensor first, "
    "Tensor end, Tensor? attn_mask=None, float? scale=None) -> Tensor"
)
paged_attention = torch.ops.lazuli.paged_attention.default


def _fits(tensor: Tensor | None, dtype: torch.dtype, *sizes: int) -> bool:
    return tensor is None or (
        (tensor.dtype, tensor.dim()) == (dtype, len(sizes))
        and all(own in (1, size) for own, size in zip(tensor.shape, sizes, strict=True))
    )


def _empty_result(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    slots: Tensor | None,
    first: Tensor,
    end: Tensor,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    def require(holds: bool, what: str) -> None:
        if not holds:
            given = (query, key, value, slots, first, end, attn_mask)
            shapes = ", ".join(f"{x.dtype} {list(x.shape)}" for x in given if x is not None)
            raise RuntimeError(f"paged_attention: {what}, but got {shapes}")

    require(
        all(x.dim() == 4 and x.numel() and x.dtype == query.dtype for x in (query, key, value))
        and query.dtype in FLOATS,
        "query, key and value must have 4 dimensions, some elements and one float type",
    )
    batch, heads, queries, features = query.shape
    require(
        key.shape[:3] == value.shape[:3]
        and len(key) in (1, batch)
        and heads % key.shape[1] == 0
        and key.shape[3] == features,
        "their batches, heads and features must agree",
    )
    keys = key.shape[2] if slots is None else slots.shape[-1]
    require(
        keys > 0 and _fits(slots, torch.int32, batch, keys), "slots must be int32 [batch, keys]"
    )
    require(
        all(_fits(x, torch.int32, batch, queries) for x in (first, end)),
        "first and end must be int32 [batch, queries]",
    )
    require(_fits(attn_mask, query.dtype, batch, heads, queries, keys), "the mask must fit")
    return query.new_empty(batch, queries, heads, value.shape[3])


def gathered(rows: Tensor, slots: Tensor) -> Tensor:
    """The keys or values in order, as [batch, key heads, keys, features]."""
    index = slots.long()[:, None, :, None]
    shape = (max(len(rows), len(slots)), rows.shape[1], -1, rows.shape[3])
    return rows.expand(shape).gather(2, index.expand(shape))


def _on_cpu(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    slots: Tensor | None,
    first: Tensor,
    end: Tensor,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    result = _empty_result(query, key, value, slots, first, end, attn_mask, scale)
    if slots is not None:
        slots = slots.clamp(0, key.shape[2] - 1)
        key, value = gathered(key, slots), gathered(value, slots)
    key, value = (x.expand(len(query), -1, -1, -1) for x in (key, value))
    positions = torch.arange(key.shape[2], device=query.device)
    mask = (first[:, None, :, None] <= positions) & (positions < end[:, None, :, None])
    if attn_mask is not None:
        mask = torch.where(mask, attn_mask, -torch.inf)
    output = F.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)
    return result.copy_(output.transpose(1, 2))


_library.impl(paged_attention, _on_cpu, "CPU")
_library.impl(paged_attention, _empty_result, "Meta")
