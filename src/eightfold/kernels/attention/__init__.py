"""Causal attention over the paged cache, for any mix of prefill and decode."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from eightfold.dispatch import Device, Draw, Kernel, Op, build_from
from eightfold.kernels.common import rounding_tolerance, triton_objections
from eightfold.kernels.fp8 import cdiv
from eightfold.kernels.paged import PAGE_SIZE, HeadsProblem, KVCache, PagedBatch

_QUERIES_AT_ONCE = 512  # bounds the reference's score matrix
_LARGEST_HEAD = 256


@dataclass(frozen=True, kw_only=True)
class AttentionProblem(HeadsProblem):
    decode_only: bool  # every sequence, padding too, owns exactly one row

    def describe(self) -> str:
        return super().describe() + (", decode" if self.decode_only else ", mixed")


def attention(q: Tensor, cache: KVCache, batch: PagedBatch, scale: float) -> Tensor:
    """`q` is contiguous [M, heads, head size]. Returns [M, heads * head size], zero in padding rows."""
    out = torch.zeros_like(q)
    starts, lengths, page_starts = (column.tolist() for column in batch[:3])
    for start, stop, length, first_page in zip(starts, starts[1:], lengths, page_starts, strict=False):
        if length == 0:
            continue
        pages = batch.pages[first_page : first_page + cdiv(length, PAGE_SIZE)]
        keys, values = (part.index_select(0, pages).flatten(0, 1)[:length].float() for part in cache)
        for low in range(start, stop, _QUERIES_AT_ONCE):
            high = min(low + _QUERIES_AT_ONCE, stop)
            seen = length - (stop - high)
            out[low:high] = _attend(q[low:high].float(), keys[:seen], values[:seen], scale)
    return out.flatten(1)


def _attend(q: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """All three are [tokens, heads, head size]; the queries are the last of the keys' tokens."""
    visible = None
    if len(q) > 1:
        visible = torch.ones(len(q), len(keys), dtype=torch.bool, device=q.device).tril(len(keys) - len(q))
    q, keys, values = (part.transpose(0, 1)[None] for part in (q, keys, values))
    out = F.scaled_dot_product_attention(q, keys, values, visible, scale=scale, enable_gqa=True)
    return out[0].transpose(0, 1)


def make_inputs(problem: AttentionProblem, tokens: int, _: bool, draw: Draw) -> tuple[Any, ...]:
    return inputs_for(problem, _awkward_sequences(tokens, problem.decode_only), draw)


def _awkward_sequences(tokens: int, decode_only: bool) -> list[tuple[int, int]]:
    """(queries, length) pairs: long enough to split, around page borders, fresh, resumed and padding."""
    lengths = (700, PAGE_SIZE + 1, 1, 0, PAGE_SIZE, 129)
    if decode_only:
        return [(1, lengths[row] if row < len(lengths) else row * 7 % 50) for row in range(tokens)]
    decodes = [(1, length) for length in lengths[: min(tokens // 4, 3)]]
    padding = tokens // 8
    fresh = (tokens - len(decodes) - padding) // 3
    resumed = tokens - len(decodes) - padding - fresh
    return [(resumed, resumed + 150), *decodes, (fresh, fresh), (padding, 0), (0, 0)]


def inputs_for(problem: AttentionProblem, sequences: list[tuple[int, int]], draw: Draw) -> tuple[Any, ...]:
    """Arguments for these (queries, length) pairs, with pages shuffled and NaN in every unused slot."""
    device, size = draw.device, problem.head_size
    query_start = [0, *accumulate(queries for queries, _ in sequences)]
    page_start = [0, *accumulate(cdiv(length, PAGE_SIZE) for _, length in sequences)]
    pages = draw.permutation(page_start[-1] + 1)
    cache = problem.stale_cache(len(pages), device)

    listed = [
        first * PAGE_SIZE + offset
        for first, (_, length) in zip(page_start, sequences, strict=False)
        for offset in range(length)
    ]
    used = torch.tensor(listed, dtype=torch.long, device=device)
    slots = pages[used // PAGE_SIZE] * PAGE_SIZE + used % PAGE_SIZE
    for part, spread in zip(cache, (1.3, 0.7), strict=True):
        part.flatten(0, 1)[slots] = (spread * draw.normal(len(slots), problem.kv_heads, size)).to(part.dtype)

    columns = query_start, [length for _, length in sequences], page_start[:-1]
    starts, lengths, firsts = (torch.tensor(column, dtype=torch.int32, device=device) for column in columns)
    q = draw.normal(query_start[-1], problem.heads, size).to(problem.dtype)
    return q, cache, PagedBatch(starts, lengths, firsts, pages), 1.2 * size**-0.5


def _objections(problem: AttentionProblem, device: Device) -> list[str]:
    objections = triton_objections(problem, device)
    if problem.head_size > _LARGEST_HEAD:
        objections.append(f"heads above {_LARGEST_HEAD} do not fit in registers")
    return objections


ATTENTION = Op(
    name="attention",
    reference=attention,
    make_inputs=make_inputs,
    tolerance=rounding_tolerance(4),  # probabilities are rounded to 16 bits before they meet the values
    kernels=(Kernel("triton", _objections, build_from(f"{__name__}.portable")),),
    reference_capturable=False,
)
