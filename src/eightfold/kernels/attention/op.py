"""Causal attention over the paged cache, for any mix of prefill and decode."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from eightfold.dispatch import Device, Draw, Kernel, Op, build_from
from eightfold.kernels.attention.kv_cache import PAGE_SIZE, HeadsProblem, KVCache, PagedBatch
from eightfold.kernels.common.contracts import rounding_tolerance, triton_objections
from eightfold.kernels.common.fp8 import GROUP, Quantized, cdiv, next_power_of_two, quantize
from eightfold.kernels.rowwise.op import then_quantize

_ROWS_AT_ONCE = 8192  # queries times heads; it bounds the reference's score matrix
_LARGEST_HEAD = 256
_LARGEST_LATENT = 512
_LARGEST_SM90_SHARE = 16
_FARTHEST_BORDER = 16_384  # that a trial reaches


@dataclass(frozen=True, kw_only=True)
class AttentionProblem(HeadsProblem):
    decode_only: bool  # every sequence, padding too, owns exactly one row
    chunk: int | None = None

    def describe(self) -> str:
        chunks = f", chunks of {self.chunk}" if self.chunk else ""
        return super().describe() + chunks + (", decode" if self.decode_only else ", mixed")


def attention(q: Tensor, cache: KVCache, batch: PagedBatch, scale: float, chunk: int | None = None) -> Tensor:
    """`q` is contiguous [M, heads, head size]. Returns [M, heads * head size], zero in padding rows.

    With a `chunk`, a query sees only keys whose `position // chunk` equals its own.
    """
    return attend_each_sequence(q, cache.read, cache.values.shape[-1], batch, scale, chunk)


def attention_quantize(
    q: Tensor, cache: KVCache, batch: PagedBatch, scale: float, chunk: int | None = None
) -> Quantized:
    return quantize(attention(q, cache, batch, scale, chunk))


def attend_each_sequence(
    q: Tensor,
    read: Callable[[Tensor], tuple[Tensor, Tensor]],
    value_size: int,
    batch: PagedBatch,
    scale: float,
    chunk: int | None,
) -> Tensor:
    out = q.new_zeros((*q.shape[:2], value_size))
    starts, lengths, page_starts = (column.tolist() for column in batch[:3])
    for row, stop, length, first_page in zip(starts, starts[1:], lengths, page_starts, strict=False):
        if length == 0:
            continue
        keys, values = read(batch.pages[first_page : first_page + cdiv(length, PAGE_SIZE)])
        while row < stop:
            position, span = length - (stop - row), chunk or length
            count = min(stop - row, cdiv(_ROWS_AT_ONCE, q.shape[1]), span - position % span)
            rows, seen = slice(row, row + count), slice(position // span * span, position + count)
            out[rows] = _attend(q[rows].float(), keys[seen], values[seen], scale)
            row += count
    return out.flatten(1)


def _attend(q: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """All three are [tokens, heads, size]; the queries are the last of the keys' tokens."""
    tokens, kv_heads, visible = len(q), keys.shape[1], None
    if tokens > 1:
        visible = torch.ones(tokens, len(keys), dtype=torch.bool, device=q.device).tril(len(keys) - tokens)
        visible = visible.repeat(q.shape[1] // kv_heads, 1)
    # Heads that share a KV head become more rows of it, so that the keys are not copied for each.
    q, keys, values = (
        part.transpose(0, 1).reshape(1, kv_heads, -1, part.shape[2]) for part in (q, keys, values)
    )
    out = F.scaled_dot_product_attention(q, keys, values, visible, scale=scale)
    return out.reshape(-1, tokens, out.shape[3]).transpose(0, 1)


def make_inputs(problem: AttentionProblem, tokens: int, _: bool, draw: Draw) -> tuple[Any, ...]:
    return inputs_for(problem, awkward_sequences(problem, tokens), draw)


def awkward_sequences(problem: AttentionProblem, tokens: int) -> list[tuple[int, int]]:
    """(queries, length) pairs: long enough to split, at page and chunk borders, fresh, resumed, padding."""
    border = min(problem.chunk or 0, _FARTHEST_BORDER)
    lengths = (border + 700, border + 1, border or PAGE_SIZE + 1, 0, PAGE_SIZE, 129)
    if problem.decode_only:
        return [(1, lengths[row] if row < len(lengths) else row * 7 % 50) for row in range(tokens)]
    decodes = [(1, length) for length in lengths[: min(tokens // 4, 3)]]
    padding = tokens // 8
    fresh = (tokens - len(decodes) - padding) // 3
    resumed = tokens - len(decodes) - padding - fresh
    return [
        (resumed, resumed + max(150, border - resumed // 2)),
        *decodes,
        (fresh, fresh),
        (padding, 0),
        (0, 0),
    ]


def inputs_for(problem: AttentionProblem, sequences: list[tuple[int, int]], draw: Draw) -> tuple[Any, ...]:
    """Arguments for these (queries, length) pairs, with pages shuffled and NaN in every unused slot."""
    device = draw.device
    query_start = [0, *accumulate(queries for queries, _ in sequences)]
    page_start = [0, *accumulate(cdiv(length, PAGE_SIZE) for _, length in sequences)]
    pages = draw.permutation(page_start[-1] + 1)
    cache = problem.stale_cache(len(pages), draw)
    if device.type != "meta":
        firsts = (first * PAGE_SIZE for first in page_start)
        spans = [
            torch.arange(first, first + length) for first, (_, length) in zip(firsts, sequences, strict=False)
        ]
        used = torch.cat(spans).to(device)
        keys, values = (draw.normal(len(used), *part.shape[2:]) for part in (cache.keys, cache.values))
        cache.write(pages[used // PAGE_SIZE] * PAGE_SIZE + used % PAGE_SIZE, 1.3 * keys, 0.7 * values)

    columns = query_start, [length for _, length in sequences], page_start[:-1]
    starts, lengths, lists = (torch.tensor(column, dtype=torch.int32, device=device) for column in columns)
    batch, scale = (
        PagedBatch(starts, lengths, lists, pages),
        1.2 * (problem.head_size + problem.latent) ** -0.5,
    )
    q, q_latent = (
        draw.normal(query_start[-1], problem.heads, size).to(problem.dtype)
        for size in (problem.head_size, problem.latent)
    )
    return (q, q_latent, cache, batch, scale) if problem.latent else (q, cache, batch, scale, problem.chunk)


def triton_attention_objections(problem: AttentionProblem, device: Device) -> list[str]:
    objections = triton_objections(problem, device)
    if problem.head_size > _LARGEST_HEAD or problem.latent > _LARGEST_LATENT:
        objections.append("heads this large do not fit in registers")
    return objections


def _quantizing_objections(problem: AttentionProblem, device: Device) -> list[str]:
    return triton_attention_objections(problem, device) + _group_objections(problem)


def _group_objections(problem: AttentionProblem) -> list[str]:
    size = problem.head_size
    if size != max(next_power_of_two(size), 16) or problem.heads // problem.kv_heads * size % GROUP:
        return [f"a program's heads are not whole groups of {GROUP}"]
    return []


def hopper_objections(problem: AttentionProblem, device: Device, about_shape: list[str]) -> list[str]:
    if device.capability != 90:
        return ["for sm_90 only"]
    return about_shape if problem.dtype.itemsize == 2 else ["for 16-bit activations only", *about_shape]


def sm90_objections(problem: AttentionProblem, device: Device) -> list[str]:
    objections = []
    if problem.fp8_cache and problem.head_size != 128:
        objections.append("reads an FP8 cache only with heads of 128")
    if problem.head_size not in (64, 128):
        objections.append("for heads of 64 or 128 only")
    if problem.heads > _LARGEST_SM90_SHARE * problem.kv_heads:
        objections.append(f"at most {_LARGEST_SM90_SHARE} heads may share a KV head")
    return hopper_objections(problem, device, objections)


def sm90_quantizing_objections(problem: AttentionProblem, device: Device) -> list[str]:
    return sm90_objections(problem, device) or _group_objections(problem)


_TOLERANCE = rounding_tolerance(4)  # probabilities are rounded to 16 bits before they meet the values

ATTENTION = Op(
    name="attention",
    reference=attention,
    make_inputs=make_inputs,
    tolerance=_TOLERANCE,
    kernels=(
        Kernel("cuda_sm90", sm90_objections, build_from("eightfold.kernels.attention.sm90.launch")),
        Kernel("triton", triton_attention_objections, build_from("eightfold.kernels.attention.triton")),
    ),
    reference_capturable=False,
)

ATTENTION_QUANTIZE = then_quantize(
    ATTENTION,
    attention_quantize,
    Kernel(
        "cuda_sm90",
        sm90_quantizing_objections,
        build_from("eightfold.kernels.attention.sm90.launch", "build_quantizing"),
    ),
    Kernel(
        "triton", _quantizing_objections, build_from("eightfold.kernels.attention.triton", "build_quantizing")
    ),
    cancels=True,
)
