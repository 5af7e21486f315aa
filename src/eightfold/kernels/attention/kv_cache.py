"""The paged KV cache, and where one step's sequences are stored in it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from eightfold.dispatch import Draw, Problem
from eightfold.kernels.common.fp8 import FP8, FP8_MAX

PAGE_SIZE = 16


class KVCache(NamedTuple):
    """One layer's keys and values, each contiguous [pages, PAGE_SIZE, KV heads, head size].

    Cache slot `page * PAGE_SIZE + offset` holds one token. Unwritten slots may hold NaN. An e4m3 cache has
    `scales`, float32 [2, KV heads]: row 0 for the keys and row 1 for the values.

    An MLA cache has one KV head and one scale. Its `values` are the latents, which also serve as most of each
    key. Its `keys` hold only the rotary part.
    """

    keys: Tensor
    values: Tensor
    scales: Tensor | None = None

    def read(self, pages: Tensor) -> tuple[Tensor, Tensor]:
        """The keys and values of these pages, as float32 [slots, KV heads, head size]."""
        keys = self.keys.index_select(0, pages).flatten(0, 1).float()
        values = self.values.index_select(0, pages).flatten(0, 1).float()
        if self.scales is None:
            return keys, values
        return keys * self.scales[0, :, None], values * self.scales[1, :, None]

    def write(self, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        """Writes row r to cache slot `slots[r]`, or nowhere if that is -1."""
        written = (slots >= 0).nonzero()[:, 0]
        targets = slots.index_select(0, written).long()
        for index, (part, rows) in enumerate(((self.keys, keys), (self.values, values))):
            rows = rows.index_select(0, written)
            if self.scales is not None:
                rows = (rows.float() / self.scales[index, :, None]).clamp(-FP8_MAX, FP8_MAX)
            row_bytes = rows.to(part.dtype).view(torch.uint8)
            part.flatten(0, 1).view(torch.uint8).index_copy_(0, targets, row_bytes)


class PagedBatch(NamedTuple):
    """The S sequences of a step, as int32 device tensors, so that a graph can replay any batch.

    Every query row belongs to one sequence, and a sequence's queries are its last tokens. A sequence of
    length 0 is padding, though it may own rows.
    """

    query_start: Tensor  # [S + 1]: sequence s owns rows query_start[s] up to query_start[s + 1]
    lengths: Tensor  # [S]: tokens in the cache, this step's included
    page_start: Tensor  # [S]: where each sequence's page table begins in `pages`
    pages: Tensor  # all the page tables, concatenated


def slots_in(pages: Tensor, length: int) -> Tensor:
    """The cache slots of a sequence's first `length` tokens. `pages` starts with its page table."""
    positions = torch.arange(length, dtype=pages.dtype, device=pages.device)
    return pages[positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE


@dataclass(frozen=True, kw_only=True)
class AttentionShape(Problem):
    """The shape of the heads and of their KV cache. The problem of every op on the cache extends it."""

    heads: int
    kv_heads: int
    head_size: int
    latent: int = 0  # for MLA, the latent's width (kv_lora_rank); `head_size` is then the rotary width
    fp8_cache: bool = False

    @property
    def value_size(self) -> int:
        return self.latent or self.head_size

    @property
    def cache_dtype(self) -> torch.dtype:
        return FP8 if self.fp8_cache else self.dtype

    @property
    def bytes_per_token(self) -> int:
        return self.kv_heads * (self.head_size + self.value_size) * self.cache_dtype.itemsize

    @property
    def page_bytes(self) -> int:
        return PAGE_SIZE * self.bytes_per_token

    def describe(self) -> str:
        size = f"{self.latent}+{self.head_size}" if self.latent else self.head_size
        return f"{self.heads}/{self.kv_heads} heads of {size}" + (", FP8 cache" if self.fp8_cache else "")

    def stale_cache(self, pages: int, draw: Draw) -> KVCache:
        """A cache full of NaN for trials, so that reading an unwritten slot shows in the output."""

        def full_of_nan(size: int) -> Tensor:
            shape = (pages, PAGE_SIZE, self.kv_heads, size)
            return torch.full(shape, torch.nan, device=draw.device).to(self.cache_dtype)

        keys = full_of_nan(self.head_size)
        values = full_of_nan(self.value_size)
        # The scales are small enough that outliers saturate.
        scales = draw.uniform(0.01, 0.05, 1 if self.latent else 2, self.kv_heads).expand(2, -1).contiguous()
        return KVCache(keys, values, scales if self.fp8_cache else None)
