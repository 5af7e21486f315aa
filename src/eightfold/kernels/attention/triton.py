"""Paged attention in Triton: a split-KV kernel for sequences with one query, a tiled one for the rest.

Both put the query heads that share a KV head in one tile, so a key is read once for all of them. Grids
depend on the padded batch alone; lengths, pages and chunk borders are worked out on the device.
"""

import math
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from eightfold.dispatch import Device, Run
from eightfold.kernels.attention.kv_cache import KVCache, PagedBatch
from eightfold.kernels.attention.online_softmax import (
    attend,
    load_queries,
    merge,
    no_keys_yet,
    normalize,
    store_heads,
)
from eightfold.kernels.attention.op import AttentionProblem
from eightfold.kernels.attention.tiles import choose_tiles, count_splits, padded
from eightfold.kernels.common.arrivals import arrival_counters
from eightfold.kernels.common.fp8 import GROUP, Quantized, next_power_of_two
from eightfold.kernels.common.triton import (
    RowOutput,
    arrived_last,
    cache_arguments,
    for_any_tensor_size,
    overlapping,
    pdl_wait,
)

_SEARCH_WIDTH = tl.constexpr(256)


@for_any_tensor_size
@triton.jit(do_not_specialize=["sequences"])
def _prefill(
    Q: tl.tensor,
    QLatent: tl.tensor,
    Keys: tl.tensor,
    Values: tl.tensor,
    Scales: tl.tensor,
    Out: tl.tensor,
    OutScale: tl.tensor,
    QueryStart: tl.tensor,
    Lengths: tl.tensor,
    PageStart: tl.tensor,
    Pages: tl.tensor,
    scale: float,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    DIMS: tl.constexpr,
    V_SIZE: tl.constexpr,
    V_DIMS: tl.constexpr,
    CHUNK: tl.constexpr,
    PTX: tl.constexpr,
    sequences: int,
    SHARE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program takes ROWS (token, head) pairs of one sequence, for one KV head.

    Sequence s starts at tile `query_start[s] * SHARE // ROWS + s`, which leaves room for its ragged last
    tile and needs no table from the host.
    """
    pdl_wait(OVERLAP)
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
    token = row // SHARE
    head, live = (
        ((query_start + token).to(tl.int64) * KV_HEADS + kv_head) * SHARE + row % SHARE,
        token < queries,
    )
    q = load_queries(Q, head, live, Keys, SIZE, DIMS)
    q_latent = None if QLatent is None else load_queries(QLatent, head, live, Keys, V_SIZE, V_DIMS)
    if Scales is not None:
        scale *= tl.load(Scales + kv_head)

    # The tile's keys: from `start` to `middle` every row sees them all, and from there to `stop` some do.
    length = tl.load(Lengths + sequence)
    earlier = length - queries
    first_position = earlier + first_row // SHARE
    stop = tl.minimum(earlier + (first_row + ROWS - 1) // SHARE + 1, length)
    start = 0 if CHUNK is None else tl.maximum(first_position, 0) // CHUNK * CHUNK
    middle = start + tl.maximum(first_position + 1 - start, 0) // KEYS * KEYS
    if CHUNK is not None:
        middle = tl.where(stop - start > CHUNK, start, middle)

    Keys += kv_head * SIZE
    Values += kv_head * V_SIZE
    Pages += tl.load(PageStart + sequence)
    state = no_keys_yet(ROWS, V_DIMS)
    # fmt: off
    state = attend(state, q, q_latent, Keys, Values, Pages, start, middle, None, scale,
                   KV_HEADS, SIZE, V_SIZE, CHUNK, KEYS, PTX, False)
    out, _, total = attend(state, q, q_latent, Keys, Values, Pages, middle, stop, earlier + token, scale,
                           KV_HEADS, SIZE, V_SIZE, CHUNK, KEYS, PTX, False)
    # fmt: on
    out = normalize(out, total)
    if Scales is not None:
        out *= tl.load(Scales + KV_HEADS + kv_head)
    store_heads(Out, OutScale, head, live, out.to(Q.dtype.element_ty), V_SIZE)


@for_any_tensor_size
@triton.jit
def _decode(
    Q: tl.tensor,
    QLatent: tl.tensor,
    Keys: tl.tensor,
    Values: tl.tensor,
    Scales: tl.tensor,
    Out: tl.tensor,
    OutScale: tl.tensor,
    QueryStart: tl.tensor,
    Lengths: tl.tensor,
    PageStart: tl.tensor,
    Pages: tl.tensor,
    scale: float,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    DIMS: tl.constexpr,
    V_SIZE: tl.constexpr,
    V_DIMS: tl.constexpr,
    CHUNK: tl.constexpr,
    PTX: tl.constexpr,
    Parts: tl.tensor,
    PartWeights: tl.tensor,
    Arrivals: tl.tensor,
    TEAMS: tl.constexpr,
    TEAM: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    PAIRED: tl.constexpr,
    MERGE_ROWS: tl.constexpr,
    MERGE_AT_ONCE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program takes one stretch of one sequence's keys, for one team; the last to finish merges.

    A team is TEAM heads that share a KV head: all that do, unless they are more than a tile holds.
    """
    pdl_wait(OVERLAP)
    unit, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    sequence, control = unit // TEAMS, unit % TEAMS
    kv_head = control // (TEAMS // KV_HEADS)
    query_start = tl.load(QueryStart + sequence)
    queries = tl.load(QueryStart + sequence + 1) - query_start
    length = tl.load(Lengths + sequence)
    Pages += tl.load(PageStart + sequence)
    earliest = 0 if CHUNK is None else tl.maximum(length - 1, 0) // CHUNK * CHUNK
    stretch = tl.maximum(tl.cdiv(length - earliest, splits * KEYS), 1) * KEYS
    busy_splits = tl.maximum(tl.cdiv(length - earliest, stretch), 1)
    if (queries != 1) | (split >= busy_splits):
        return

    row = tl.arange(0, ROWS)
    first_head, live = (query_start.to(tl.int64) * TEAMS + control) * TEAM, row < TEAM
    q = load_queries(Q, first_head + row, live, Keys, SIZE, DIMS)
    q_latent = (
        None if QLatent is None else load_queries(QLatent, first_head + row, live, Keys, V_SIZE, V_DIMS)
    )
    if Scales is not None:
        scale *= tl.load(Scales + kv_head)
    start = earliest + split * stretch
    stop = tl.minimum(start + stretch, length)
    Keys += kv_head * SIZE
    Values += kv_head * V_SIZE
    last = tl.zeros((ROWS,), tl.int32) + stop - 1
    # fmt: off
    out, best, total = attend(no_keys_yet(ROWS, V_DIMS), q, q_latent, Keys, Values, Pages, start, stop, last,
                              scale, KV_HEADS, SIZE, V_SIZE, None, KEYS, PTX, PAIRED)
    # fmt: on
    out = normalize(out, total)
    if Scales is not None:
        out *= tl.load(Scales + KV_HEADS + kv_head)

    if busy_splits == 1:
        store_heads(Out, OutScale, first_head + row, live, out.to(Q.dtype.element_ty), V_SIZE)
    else:
        dim = tl.arange(0, V_DIMS)[None, :]
        Parts += unit.to(tl.int64) * splits * TEAM * V_SIZE
        PartWeights += unit * splits * TEAM
        tl.store(
            Parts + (split * TEAM + row[:, None]) * V_SIZE + dim, out, mask=live[:, None] & (dim < V_SIZE)
        )
        tl.store(PartWeights + split * TEAM + row, best + tl.log2(total), mask=live)
        if arrived_last(Arrivals + unit, busy_splits):
            merged = merge(Parts, PartWeights, busy_splits, TEAM, V_SIZE, V_DIMS, MERGE_ROWS, MERGE_AT_ONCE)
            member = tl.arange(0, MERGE_ROWS)
            store_heads(
                Out, OutScale, first_head + member, member < TEAM, merged.to(Q.dtype.element_ty), V_SIZE
            )


def build(problem: AttentionProblem, device: Device, quantized: bool = False) -> Run:
    kv_heads, size, v_size = problem.kv_heads, problem.head_size, problem.value_size
    share = problem.heads // kv_heads
    shape = kv_heads, size, padded(size), v_size, padded(v_size), problem.chunk, device.vendor == "nvidia"
    prefill, decode = choose_tiles(problem, device)
    control = max(
        count
        for count in range(1, min(share, decode.rows) + 1)
        if share % count == 0 and not (quantized and count * size % GROUP)
    )
    teams, merge_rows = problem.heads // control, next_power_of_two(control)
    merge_at_once = min(max(64 * 32 * decode.warps // (merge_rows * padded(v_size)), 1), 8)  # 64 registers
    widens_by_itself = problem.fp8_cache and problem.dtype != torch.float32 and device.capability >= 89
    paired = widens_by_itself and not problem.latent and size >= 32

    def launch(
        q: Tensor, q_latent: Tensor | None, cache: KVCache, batch: PagedBatch, scale: float
    ) -> Tensor | Quantized:
        out = RowOutput.like(q, problem.heads * v_size, quantized, device)
        sequences = len(batch.lengths)
        shared = (
            *(q, q_latent, *cache_arguments(cache, device, writing=False), out.values, out.scale),
            *(*batch, scale * math.log2(math.e), *shape),
        )
        splits = count_splits(problem, device, decode, sequences, teams)
        parts = sequences * problem.heads * splits if splits > 1 else 1
        _decode[sequences * teams, splits](
            *shared,
            *(q.new_empty(parts * width, dtype=torch.float32) for width in (v_size, 1)),
            arrival_counters(q.device),
            *(teams, control, decode.rows, decode.keys, paired, merge_rows, merge_at_once),
            num_warps=decode.warps,
            num_stages=decode.stages,
            **overlapping(device),
        )
        if not problem.decode_only:
            tiles = len(q) * share // prefill.rows + sequences
            _prefill[(tiles * kv_heads,)](
                *shared,
                *(sequences, share, prefill.rows, prefill.keys),
                num_warps=prefill.warps,
                num_stages=prefill.stages,
                **overlapping(device),
            )
        return out.result

    if problem.latent:
        return launch
    return lambda q, cache, batch, scale, chunk=None: launch(q, None, cache, batch, scale)


build_quantizing = partial(build, quantized=True)
