"""Transformers' paged cache, with memory for only as many pages as have been in use at once."""

import dataclasses
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from transformers.generation.continuous_batching.cache import PagedAttentionCache
from transformers.generation.continuous_batching.cache_allocators import CachePool

from _lazuli import _C

# A step is captured for each size of the pool, so the first holds a few short requests.
_FEWEST_ROWS = 1024


class _Pool(CachePool):
    """Gives each of Transformers' blocks, while it is taken, the lowest page of ours that is free.

    Page 0 takes what padding writes.
    """

    def reset(self) -> None:
        super().reset()
        self.pages: list[dict[int, int]] = [{} for _ in range(self.num_allocators)]

    def get_free_blocks(self, index: int, num_blocks: int) -> list[int]:
        blocks: list[int] = super().get_free_blocks(index, num_blocks)
        if blocks:
            pages = self.pages[index]
            free = set(range(1, len(pages) + num_blocks + 1)).difference(pages.values())
            pages.update(zip(blocks, sorted(free), strict=False))
        return blocks

    def free_blocks(self, index: int, block_ids: list[int]) -> None:
        super().free_blocks(index, block_ids)
        for block in block_ids:
            del self.pages[index][block]


@dataclasses.dataclass
class Rows:
    """The keys and the values of the layers of one kind, each as [1, heads, rows, features]."""

    allocator: Any
    states: dict[int, tuple[torch.Tensor, ...]]
    count: int = 0

    @property
    def window(self) -> int | None:
        return getattr(self.allocator, "sliding_window", None)

    def find(self, indices: np.ndarray) -> np.ndarray:
        """The rows for Transformers' indices. There are then as many as those need."""
        allocator = self.allocator
        blocks, offsets = np.divmod(indices, allocator.block_physical_stride)
        distinct, which = np.unique(blocks, return_inverse=True)
        known = allocator.pool.pages[allocator.index]
        pages = np.array([known.get(block, 0) for block in distinct.tolist()], dtype=np.int64)
        self._make_room((int(pages.max(initial=0)) + 1) * allocator.tokens_per_page)
        return pages[which] * allocator.tokens_per_page + offsets

    def _make_room(self, needed: int) -> None:
        if needed <= self.count:
            return
        most = (self.allocator.num_blocks + 1) * self.allocator.tokens_per_page
        count = min(max(1 << (needed - 1).bit_length(), _FEWEST_ROWS), most)
        for layer, states in self.states.items():
            self.states[layer] = tuple(F.pad(x, (0, 0, 0, count - x.shape[2])) for x in states)
            del states
            _C.sync()  # So one layer at a time is there twice.
        self.count = count


class GrowingPagedCache(PagedAttentionCache):
    """Transformers keeps the accounts, of a tensor that has no memory."""

    def __init__(self, **options: Any) -> None:
        super().__init__(device=torch.device("meta"), **options)
        self.pool = _Pool(self.num_sectors, len(self.cache_allocators))
        self.rows: dict[str, Rows] = {}
        for name, allocator in self.cache_allocators.items():
            allocator.pool = self.pool
            self.pool.set_blocks_per_sector(allocator.index, allocator.blocks_per_sector)
            shape = (1, allocator.num_key_value_heads, 0, allocator.head_dim)
            nothing = torch.empty(shape, dtype=self.dtype, device="lazuli")
            self.rows[name] = Rows(
                allocator, dict.fromkeys(allocator.layer_indices, (nothing,) * 2)
            )

    def can_store_request_tokens(self, state: Any, request_len: int, dry_run: bool = False) -> bool:
        """Pages that are kept only in case their prompt comes again are not worth more memory."""
        for rows in () if dry_run else self.rows.values():
            allocator = rows.allocator
            new = allocator.needs_new_blocks(state.request_id, state.current_len(), request_len)
            pages = 1 + len(self.pool.pages[allocator.index]) + new
            if new > 0 and pages * allocator.tokens_per_page > max(rows.count, _FEWEST_ROWS):
                self.evict_cached_blocks()
        return bool(super().can_store_request_tokens(state, request_len, dry_run))

    def perform_cache_copy(self, copies: dict[str, tuple[list[int], list[int]]]) -> None:
        for name, blocks in copies.items():
            rows = self.rows[name]
            page = np.arange(rows.allocator.tokens_per_page)
            starts = np.array(blocks, dtype=np.int64) * rows.allocator.block_physical_stride
            found = rows.find((starts[..., None] + page).ravel()).reshape(2, -1)
            source, target = torch.from_numpy(found).to("lazuli")
            for states in rows.states.values():
                for x in states:
                    x.index_copy_(2, target, x.index_select(2, source))
        _C.sync()

    def release_memory(self) -> int:
        """It would only move to the same memory."""
        return 0
