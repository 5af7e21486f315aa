"""The paged KV cache, and how one step's sequences lie in it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from eightfold.dispatch import Problem

PAGE_SIZE = 16


class KVCache(NamedTuple):
    """One layer's keys and values, each contiguous [pages, PAGE_SIZE, KV heads, head size].

    Slot `page * PAGE_SIZE + offset` holds one token. Slots that nobody wrote may hold NaN.
    """

    keys: Tensor
    values: Tensor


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

    def describe(self) -> str:
        return f"{self.heads}/{self.kv_heads} heads of {self.head_size}"

    def stale_cache(self, pages: int, device: torch.device) -> KVCache:
        """A cache full of NaN, in which reading an unwritten slot shows."""
        shape = (pages, PAGE_SIZE, self.kv_heads, self.head_size)
        return KVCache(*(torch.full(shape, torch.nan, dtype=self.dtype, device=device) for _ in range(2)))
