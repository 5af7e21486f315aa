"""Paged attention in Triton: a split-KV kernel for sequences with one query, a tiled one for the rest.

Both put the query heads that share a KV head in one tile, so a key is read once for all of them. Grids
depend on the padded batch alone; lengths and pages are read on the device.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from eightfold.dispatch import Device, Run
from eightfold.kernels import paged
from eightfold.kernels.arrivals import COUNTERS, arrival_counters
from eightfold.kernels.attention import AttentionProblem
from eightfold.kernels.fp8 import cdiv, next_power_of_two
from eightfold.kernels.triton_common import arrived_last

PAGE_SIZE = tl.constexpr(paged.PAGE_SIZE)
_SEARCH_WIDTH = tl.constexpr(256)
_MERGE_WIDTH = tl.constexpr(8)
_MOST_SPLITS = 32


@triton.jit
def _attend(
    state: tl.tuple,
    q: tl.tensor,
    Keys: tl.tensor,
    Values: tl.tensor,
    Pages: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    positions: tl.tensor,
    scale: float,
    SLOT: tl.constexpr,
    SIZE: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tuple:
    """Folds keys `start` up to `stop` into a running softmax, in base 2.

    Query row r sees keys up to positions[r]. With `positions` None, every row sees every key and the
    range is whole tiles, so nothing is masked.
    """
    out, best, total = state
    dim = tl.arange(0, q.shape[1])[None, :]
    for first in range(start, stop, KEYS):
        key = first + tl.arange(0, KEYS)
        if positions is None:
            page = tl.load(Pages + key // PAGE_SIZE)
            readable = dim < SIZE
        else:
            page = tl.load(Pages + key // PAGE_SIZE, mask=key < stop, other=0)
            # Masking scores is not enough: an unused slot may hold NaN, and 0 x NaN is NaN.
            readable = (key < stop)[:, None] & (dim < SIZE)
        offset = ((page.to(tl.int64) * PAGE_SIZE + key % PAGE_SIZE) * SLOT)[:, None] + dim
        k = tl.load(Keys + offset, mask=readable, other=0.0)
        v = tl.load(Values + offset, mask=readable, other=0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        if positions is not None:
            scores = tl.where(key[None, :] <= positions[:, None], scores, -float("inf"))
        new_best = tl.maximum(best, tl.max(scores, axis=1))
        weights = tl.exp2(scores - new_best[:, None])
        decay = tl.exp2(best - new_best)
        total = total * decay + tl.sum(weights, axis=1)
        out = tl.dot(weights.to(v.dtype), v, out * decay[:, None], input_precision="ieee")
        best = new_best
    return out, best, total


@triton.jit
def _no_keys_yet(ROWS: tl.constexpr, DIMS: tl.constexpr) -> tl.tuple:
    best = tl.full((ROWS,), -float("inf"), tl.float32)
    return tl.zeros((ROWS, DIMS), tl.float32), best, tl.zeros((ROWS,), tl.float32)


@triton.jit
def _normalize(out: tl.tensor, total: tl.tensor) -> tl.tensor:
    return out / tl.where(total == 0, 1.0, total)[:, None]  # padding saw no key, and stays zero


@triton.jit(do_not_specialize=["sequences"])
def _prefill(
    Q: tl.tensor,
    Keys: tl.tensor,
    Values: tl.tensor,
    Out: tl.tensor,
    QueryStart: tl.tensor,
    Lengths: tl.tensor,
    PageStart: tl.tensor,
    Pages: tl.tensor,
    scale: float,
    sequences: int,
    KV_HEADS: tl.constexpr,
    SHARE: tl.constexpr,
    SIZE: tl.constexpr,
    DIMS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A program takes ROWS (token, head) pairs of one sequence, for one KV head.

    Sequence s starts at tile `query_start[s] * SHARE // ROWS + s`, which leaves room for its ragged last
    tile and needs no table from the host.
    """
    kv_head = tl.program_id(0) % KV_HEADS
    tile = (tl.num_programs(0) - 1 - tl.program_id(0)) // KV_HEADS  # late tiles run longest, so go first
    sequence = -1
    for first in range(0, sequences, _SEARCH_WIDTH):
        candidate = first + tl.arange(0, _SEARCH_WIDTH)
        listed = candidate < sequences
        first_tile = tl.load(QueryStart + candidate, mask=listed, other=0) * SHARE // ROWS + candidate
        sequence += tl.sum((listed & (first_tile <= tile)).to(tl.int32), axis=0)
    query_start = tl.load(QueryStart + sequence)
    queries = tl.load(QueryStart + sequence + 1) - query_start
    first_row = (tile - query_start * SHARE // ROWS - sequence) * ROWS
    if (queries == 1) | (first_row >= queries * SHARE):
        return

    row = first_row + tl.arange(0, ROWS)
    token, dim = row // SHARE, tl.arange(0, DIMS)[None, :]
    head = ((query_start + token).to(tl.int64) * KV_HEADS + kv_head) * SHARE + row % SHARE
    inside = (token < queries)[:, None] & (dim < SIZE)
    q = tl.load(Q + head[:, None] * SIZE + dim, mask=inside, other=0.0)

    length = tl.load(Lengths + sequence)
    earlier = length - queries
    seen_by_all = tl.maximum(earlier + first_row // SHARE + 1, 0) // KEYS * KEYS
    seen_by_any = tl.minimum(earlier + (first_row + ROWS - 1) // SHARE + 1, length)
    Keys += kv_head * SIZE
    Values += kv_head * SIZE
    Pages += tl.load(PageStart + sequence)
    SLOT: tl.constexpr = KV_HEADS * SIZE
    state = _no_keys_yet(ROWS, DIMS)
    state = _attend(state, q, Keys, Values, Pages, 0, seen_by_all, None, scale, SLOT, SIZE, KEYS)
    out, _, total = _attend(
        state, q, Keys, Values, Pages, seen_by_all, seen_by_any, earlier + token, scale, SLOT, SIZE, KEYS
    )
    tl.store(Out + head[:, None] * SIZE + dim, _normalize(out, total), mask=inside)


@triton.jit
def _decode(
    Q: tl.tensor,
    Keys: tl.tensor,
    Values: tl.tensor,
    Out: tl.tensor,
    QueryStart: tl.tensor,
    Lengths: tl.tensor,
    PageStart: tl.tensor,
    Pages: tl.tensor,
    scale: float,
    Parts: tl.tensor,
    PartWeights: tl.tensor,
    Arrivals: tl.tensor,
    KV_HEADS: tl.constexpr,
    SHARE: tl.constexpr,
    SIZE: tl.constexpr,
    DIMS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    MERGE_ROWS: tl.constexpr,
) -> None:
    """A program takes one stretch of one sequence's keys, for one KV head; the last to finish merges."""
    unit, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    sequence, kv_head = unit // KV_HEADS, unit % KV_HEADS
    query_start = tl.load(QueryStart + sequence)
    queries = tl.load(QueryStart + sequence + 1) - query_start
    length = tl.load(Lengths + sequence)
    Pages += tl.load(PageStart + sequence)
    stretch = tl.maximum(tl.cdiv(length, splits * KEYS), 1) * KEYS
    busy_splits = tl.maximum(tl.cdiv(length, stretch), 1)
    if (queries != 1) | (split >= busy_splits):
        return

    row, dim = tl.arange(0, ROWS), tl.arange(0, DIMS)[None, :]
    first_head = (query_start.to(tl.int64) * KV_HEADS + kv_head) * SHARE
    inside = (row < SHARE)[:, None] & (dim < SIZE)
    q = tl.load(Q + (first_head + row[:, None]) * SIZE + dim, mask=inside, other=0.0)
    start = split * stretch
    stop = tl.minimum(start + stretch, length)
    Keys += kv_head * SIZE
    Values += kv_head * SIZE
    last = tl.zeros((ROWS,), tl.int32) + stop - 1
    out, best, total = _attend(
        _no_keys_yet(ROWS, DIMS),
        q,
        Keys,
        Values,
        Pages,
        start,
        stop,
        last,
        scale,
        KV_HEADS * SIZE,
        SIZE,
        KEYS,
    )
    out = _normalize(out, total)
    Out += first_head * SIZE
    if busy_splits == 1:
        tl.store(Out + row[:, None] * SIZE + dim, out, mask=inside)
    else:
        Parts += unit * splits * SHARE * SIZE
        PartWeights += unit * splits * SHARE
        tl.store(Parts + (split * SHARE + row[:, None]) * SIZE + dim, out, mask=inside)
        tl.store(PartWeights + split * SHARE + row, best + tl.log2(total), mask=row < SHARE)
        if arrived_last(Arrivals + unit, busy_splits):
            _merge(Parts, PartWeights, Out, busy_splits, SHARE, SIZE, DIMS, MERGE_ROWS)


@triton.jit
def _merge(
    Parts: tl.tensor,
    PartWeights: tl.tensor,
    Out: tl.tensor,
    splits: tl.tensor,
    SHARE: tl.constexpr,
    SIZE: tl.constexpr,
    DIMS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Averages the splits' results, each weighted by 2 to the power of its entry in PartWeights."""
    row, dim = tl.arange(0, ROWS), tl.arange(0, DIMS)
    out, best, total = _no_keys_yet(ROWS, DIMS)
    for first in range(0, splits, _MERGE_WIDTH):
        split = first + tl.arange(0, _MERGE_WIDTH)[:, None]
        part = split * SHARE + tl.minimum(row, SHARE - 1)[None, :]
        # ".cg" reads past this SM's L1, which other SMs' stores do not update.
        scores = tl.load(PartWeights + part, mask=split < splits, other=-float("inf"), cache_modifier=".cg")
        stored = (split < splits)[:, :, None] & (dim < SIZE)[None, None, :]
        Part = Parts + part[:, :, None] * SIZE + dim[None, None, :]
        parts = tl.load(Part, mask=stored, other=0.0, cache_modifier=".cg")
        new_best = tl.maximum(best, tl.max(scores, axis=0))
        weights, decay = tl.exp2(scores - new_best[None, :]), tl.exp2(best - new_best)
        out = out * decay[:, None] + tl.sum(parts * weights[:, :, None], axis=0)
        total = total * decay + tl.sum(weights, axis=0)
        best = new_best
    inside = (row < SHARE)[:, None] & (dim < SIZE)[None, :]
    tl.store(Out + row[:, None] * SIZE + dim[None, :], _normalize(out, total), mask=inside)


class Tile(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int

    def shrunk_to_fit(self, row_bytes: int, device: Device, least_rows: int) -> "Tile":
        """Gives up depth, then keys, then rows, until q and the staged keys and values fit."""
        rows, keys, warps, stages = self
        while (2 * rows + 2 * keys * stages) * row_bytes > device.shared_memory:
            if stages > 2:
                stages -= 1
            elif keys > 16 and (keys * 2 > rows or rows == least_rows):
                keys //= 2
            elif rows > least_rows:
                rows, warps = rows // 2, 4
            else:
                return Tile(rows, keys, warps, 1)
        return Tile(rows, keys, warps, stages)


def choose_tiles(problem: AttentionProblem, device: Device) -> tuple[Tile, Tile]:
    """The prefill tile and the decode tile."""
    row_bytes = max(next_power_of_two(problem.head_size), 16) * problem.dtype.itemsize
    decode_rows = max(next_power_of_two(problem.heads // problem.kv_heads), 16)
    if problem.dtype == torch.float32 or device.capability == 75:
        # These dots become plain multiply-adds, which spill registers on larger tiles.
        prefill, decode = Tile(32, 16, 4, 1), Tile(decode_rows, 16, 4, 1)
    else:
        prefill, decode = Tile(128 if row_bytes <= 256 else 64, 64, 8, 3), Tile(decode_rows, 64, 4, 3)
    return prefill.shrunk_to_fit(row_bytes, device, 16), decode.shrunk_to_fit(row_bytes, device, decode_rows)


def build(problem: AttentionProblem, device: Device) -> Run:
    kv_heads, size = problem.kv_heads, problem.head_size
    share = problem.heads // kv_heads
    shape = kv_heads, share, size, max(next_power_of_two(size), 16)
    prefill, decode = choose_tiles(problem, device)

    def count_splits(sequences: int) -> int:
        """Enough to give every SM a few programs. A mixed step is padded, so assume that few decode."""
        if sequences * kv_heads > COUNTERS:
            return 1
        decoding = sequences if problem.decode_only else min(sequences, 16)
        return min(cdiv(2 * device.sm_count, decoding * kv_heads), _MOST_SPLITS)

    def run(q: Tensor, cache: paged.KVCache, batch: paged.PagedBatch, scale: float) -> Tensor:
        out = q.new_empty((len(q), problem.heads * size))
        sequences = len(batch.lengths)
        shared = q, *cache, out, *batch, scale * math.log2(math.e)
        splits = count_splits(sequences)
        parts = sequences * problem.heads * splits if splits > 1 else 1
        scratch = [q.new_empty(parts * width, dtype=torch.float32) for width in (size, 1)]
        _decode[sequences * kv_heads, splits](
            *shared,
            *scratch,
            arrival_counters(q.device),
            *shape,
            decode.rows,
            decode.keys,
            next_power_of_two(share),
            num_warps=decode.warps,
            num_stages=decode.stages,
            **device.triton_options,
        )
        if not problem.decode_only:
            tiles = len(q) * share // prefill.rows + sequences
            _prefill[(tiles * kv_heads,)](
                *shared,
                sequences,
                *shape,
                prefill.rows,
                prefill.keys,
                num_warps=prefill.warps,
                num_stages=prefill.stages,
                **device.triton_options,
            )
        return out

    return run
