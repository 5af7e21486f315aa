"""The paged KV cache, and how one step's sequences lie in it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from eightfold.dispatch import Draw, Problem
from eightfold.kernels.common.fp8 import FP8, FP8_MAX

PAGE_SIZE = 16


class KVCache(NamedTuple):
    """One layer's keys and values, each contiguous [pages, PAGE_SIZE, KV heads, head size].

    Slot `page * PAGE_SIZE + offset` holds one token. Slots that nobody wrote may hold NaN. An e4m3 cache has
    `scales`, float32 [2, KV heads]: the keys', then the values'.

    A latent cache has one KV head and one scale. Its `values` are the latents, which are the larger part of
    each key as well, and its `keys` are the rotary part alone.
    """

    keys: Tensor
    values: Tensor
    scales: Tensor | None = None

    def read(self, pages: Tensor) -> tuple[Tensor, Tensor]:
        """The keys and values of these pages, as float32 [slots, KV heads, head size]."""
        keys, values = (part.index_select(0, pages).flatten(0, 1).float() for part in self[:2])
        if self.scales is None:
            return keys, values
        return keys * self.scales[0, :, None], values * self.scales[1, :, None]

    def write(self, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        """Row r goes to slots[r], unless that is -1."""
        live = (slots >= 0).nonzero()[:, 0]
        targets = slots.index_select(0, live).long()
        for index, (part, rows) in enumerate(((self.keys, keys), (self.values, values))):
            rows = rows.index_select(0, live)
            if self.scales is not None:
                rows = (rows.float() / self.scales[index, :, None]).clamp(-FP8_MAX, FP8_MAX)
            part.flatten(0, 1).view(torch.uint8).index_copy_(
                0, targets, rows.to(part.dtype).view(torch.uint8)
            )


class PagedBatch(NamedTuple):
    """The S sequences of a step, as int32 device tensors, so that a graph can replay any batch.

    Every query row belongs to one sequence, and its queries are its last tokens. A sequence of length 0
    is padding; it may own rows.
    """

    query_start: Tensor  # [S + 1]: sequence s owns rows query_start[s] up to query_start[s + 1]
    lengths: Tensor  # [S]: tokens in the cache, this step's included
    page_start: Tensor  # [S]: where each sequence's list begins in `pages`
    pages: Tensor  # all the page lists, end to end


@dataclass(frozen=True, kw_only=True)
class HeadsProblem(Problem):
    """The shape that every op on the cache shares."""

    heads: int
    kv_heads: int
    head_size: int
    latent: int = 0  # the width of a latent cache's latents; `head_size` is then that of the rotary part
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

    def describe(self) -> str:
        size = f"{self.latent}+{self.head_size}" if self.latent else self.head_size
        return f"{self.heads}/{self.kv_heads} heads of {size}" + (", FP8 cache" if self.fp8_cache else "")

    def stale_cache(self, pages: int, draw: Draw) -> KVCache:
        """A cache full of NaN, in which reading an unwritten slot shows."""
        keys, values = (
            torch.full((pages, PAGE_SIZE, self.kv_heads, size), torch.nan, device=draw.device).to(
                self.cache_dtype
            )
            for size in (self.head_size, self.value_size)
        )
        # Small enough for outliers to saturate.
        scales = draw.uniform(0.01, 0.05, 1 if self.latent else 2, self.kv_heads).expand(2, -1).contiguous()
        return KVCache(keys, values, scales if self.fp8_cache else None)
