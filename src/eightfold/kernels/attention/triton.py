"""Paged attention in Triton: a split-KV kernel for sequences with one query, a tiled one for the rest.

Both put the query heads that share a KV head in one tile, so a key is read once for all of them. Grids
depend on the padded batch alone; lengths, pages and the borders of chunks and windows are worked out on the
device. Keys before the first that a tile sees are never loaded, so their pages may have been freed.
"""

import math
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from eightfold.dispatch import Device, Run
from eightfold.kernels.attention.kv_cache import PAGE_SIZE, KVCache, PagedBatch
from eightfold.kernels.attention.online_softmax import (
    add_sinks,
    attend,
    initial_state,
    load_queries,
    merge,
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
    Sinks: tl.tensor,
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
    WINDOW: tl.constexpr,
    PTX: tl.constexpr,
    sequences: int,
    QUERIES_PER_KV: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    PARTS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Each program handles ROWS (token, head) pairs of one sequence, for one KV head and part of its values.

    Sequence s starts at tile `query_start[s] * QUERIES_PER_KV // ROWS + s`. That leaves room for each
    sequence's partial last tile, and needs no table from the host.
    """
    pdl_wait(OVERLAP)
    part = tl.program_id(0) % PARTS
    kv_head = tl.program_id(0) // PARTS % KV_HEADS
    tile = (tl.num_programs(0) - 1 - tl.program_id(0)) // (PARTS * KV_HEADS)  # the longest tiles start first
    sequence = -1
    for first in range(0, sequences, _SEARCH_WIDTH):
        candidate = first + tl.arange(0, _SEARCH_WIDTH)
        listed = candidate < sequences
        first_tile = (
            tl.load(QueryStart + candidate, mask=listed, other=0) * QUERIES_PER_KV // ROWS + candidate
        )
        sequence += tl.sum((listed & (first_tile <= tile)).to(tl.int32), axis=0)
    query_start = tl.load(QueryStart + sequence)
    queries = tl.load(QueryStart + sequence + 1) - query_start
    first_row = (tile - query_start * QUERIES_PER_KV // ROWS - sequence) * ROWS
    if (queries == 1) | (first_row >= queries * QUERIES_PER_KV):
        return

    row = first_row + tl.arange(0, ROWS)
    token = row // QUERIES_PER_KV
    head = ((query_start + token).to(tl.int64) * KV_HEADS + kv_head) * QUERIES_PER_KV + row % QUERIES_PER_KV
    live = token < queries
    q = load_queries(Q, head, live, Keys, SIZE, DIMS)
    q_latent = None if QLatent is None else load_queries(QLatent, head, live, Keys, V_SIZE, V_DIMS)
    if Scales is not None:
        scale *= tl.load(Scales + kv_head)

    # Every row sees the keys from `start` to `middle`. Those from `middle` to `stop` need the mask.
    length = tl.load(Lengths + sequence)
    context_length = length - queries
    first_position = context_length + first_row // QUERIES_PER_KV
    stop = tl.minimum(context_length + (first_row + ROWS - 1) // QUERIES_PER_KV + 1, length)
    start = 0 if CHUNK is None else tl.maximum(first_position, 0) // CHUNK * CHUNK
    if WINDOW is not None:
        start = tl.maximum(first_position + 1 - WINDOW, 0)
    middle = start + tl.maximum(first_position + 1 - start, 0) // KEYS * KEYS
    if CHUNK is not None:
        middle = tl.where(stop - start > CHUNK, start, middle)

    Keys += kv_head * SIZE
    Values += kv_head * V_SIZE + part * (V_SIZE // PARTS)
    Pages += tl.load(PageStart + sequence)
    state = initial_state(ROWS, V_DIMS // PARTS)
    if WINDOW is not None:
        # The first keys have left the window of the tile's last rows, so they need the mask too.
        edge = tl.minimum(start + tl.cdiv(tl.maximum(stop - WINDOW - start, 0), KEYS) * KEYS, middle)
        state = attend(
            state,
            q,
            q_latent,
            Keys,
            Values,
            Pages,
            start,
            edge,
            context_length + token,
            scale,
            KV_HEADS,
            SIZE,
            V_SIZE,
            CHUNK,
            WINDOW,
            KEYS,
            PTX,
            PAIRED=False,
        )
        start = edge
    state = attend(
        state,
        q,
        q_latent,
        Keys,
        Values,
        Pages,
        start,
        middle,
        None,
        scale,
        KV_HEADS,
        SIZE,
        V_SIZE,
        CHUNK,
        WINDOW,
        KEYS,
        PTX,
        PAIRED=False,
    )
    out, best, total = attend(
        state,
        q,
        q_latent,
        Keys,
        Values,
        Pages,
        middle,
        stop,
        context_length + token,
        scale,
        KV_HEADS,
        SIZE,
        V_SIZE,
        CHUNK,
        WINDOW,
        KEYS,
        PTX,
        PAIRED=False,
    )
    if Sinks is not None:
        sinks = tl.load(Sinks + kv_head * QUERIES_PER_KV + row % QUERIES_PER_KV)
        out, best, total = add_sinks(out, best, total, sinks)
    out = normalize(out, total)
    if Scales is not None:
        out *= tl.load(Scales + KV_HEADS + kv_head)
    store_heads(Out, OutScale, head * PARTS + part, live, out.to(Q.dtype.element_ty), V_SIZE // PARTS)


@for_any_tensor_size
@triton.jit
def _decode(
    Q: tl.tensor,
    QLatent: tl.tensor,
    Keys: tl.tensor,
    Values: tl.tensor,
    Scales: tl.tensor,
    Sinks: tl.tensor,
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
    WINDOW: tl.constexpr,
    PTX: tl.constexpr,
    Parts: tl.tensor,
    PartWeights: tl.tensor,
    Arrivals: tl.tensor,
    HEAD_GROUPS: tl.constexpr,
    GROUP_HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    PAIRED: tl.constexpr,
    PAGE: tl.constexpr,
    MERGE_ROWS: tl.constexpr,
    MERGE_AT_ONCE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Each program handles one split of one sequence's keys, for one head group. The last to finish merges.

    A head group is GROUP_HEADS query heads that share a KV head: all of them, if they fit in one tile.
    """
    pdl_wait(OVERLAP)
    unit = tl.program_id(0)
    split = tl.program_id(1)
    splits = tl.num_programs(1)
    sequence = unit // HEAD_GROUPS
    head_group = unit % HEAD_GROUPS
    kv_head = head_group // (HEAD_GROUPS // KV_HEADS)
    query_start = tl.load(QueryStart + sequence)
    queries = tl.load(QueryStart + sequence + 1) - query_start
    length = tl.load(Lengths + sequence)
    Pages += tl.load(PageStart + sequence)
    earliest = 0 if CHUNK is None else tl.maximum(length - 1, 0) // CHUNK * CHUNK
    if WINDOW is not None:
        earliest = tl.maximum(length - WINDOW, 0)
    keys_per_split = tl.maximum(tl.cdiv(length - earliest, splits * KEYS), 1) * KEYS
    busy_splits = tl.maximum(tl.cdiv(length - earliest, keys_per_split), 1)
    if (queries != 1) | (split >= busy_splits):
        return

    row = tl.arange(0, ROWS)
    first_head = (query_start.to(tl.int64) * HEAD_GROUPS + head_group) * GROUP_HEADS
    live = row < GROUP_HEADS
    q = load_queries(Q, first_head + row, live, Keys, SIZE, DIMS)
    q_latent = (
        None if QLatent is None else load_queries(QLatent, first_head + row, live, Keys, V_SIZE, V_DIMS)
    )
    if Scales is not None:
        scale *= tl.load(Scales + kv_head)
    start = earliest + split * keys_per_split
    stop = tl.minimum(start + keys_per_split, length)
    Keys += kv_head * SIZE
    Values += kv_head * V_SIZE
    last = tl.zeros((ROWS,), tl.int32) + stop - 1
    state = initial_state(ROWS, V_DIMS)
    out, best, total = attend(
        state,
        q,
        q_latent,
        Keys,
        Values,
        Pages,
        start,
        stop,
        last,
        scale,
        KV_HEADS,
        SIZE,
        V_SIZE,
        None,
        None,
        KEYS,
        PTX,
        PAIRED,
        PAGE,
    )
    if Sinks is not None:
        # Only the first split takes the sink, so that the merge counts it once.
        sinks = tl.load(Sinks + head_group * GROUP_HEADS + row, mask=live & (split == 0), other=-float("inf"))
        out, best, total = add_sinks(out, best, total, sinks)
    out = normalize(out, total)
    if Scales is not None:
        out *= tl.load(Scales + KV_HEADS + kv_head)

    if busy_splits == 1:
        store_heads(Out, OutScale, first_head + row, live, out.to(Q.dtype.element_ty), V_SIZE)
    else:
        dim = tl.arange(0, V_DIMS)[None, :]
        Parts += unit.to(tl.int64) * splits * GROUP_HEADS * V_SIZE
        PartWeights += unit * splits * GROUP_HEADS
        tl.store(
            Parts + (split * GROUP_HEADS + row[:, None]) * V_SIZE + dim,
            out,
            mask=live[:, None] & (dim < V_SIZE),
        )
        tl.store(PartWeights + split * GROUP_HEADS + row, best + tl.log2(total), mask=live)
        if arrived_last(Arrivals + unit, busy_splits):
            merged = merge(
                Parts, PartWeights, busy_splits, GROUP_HEADS, V_SIZE, V_DIMS, MERGE_ROWS, MERGE_AT_ONCE
            )
            member = tl.arange(0, MERGE_ROWS)
            store_heads(
                Out,
                OutScale,
                first_head + member,
                member < GROUP_HEADS,
                merged.to(Q.dtype.element_ty),
                V_SIZE,
            )


def _heads_per_group(problem: AttentionProblem, tile_rows: int, quantized: bool) -> int:
    """The largest head group that fits in a decode tile, and divides the query heads of one KV head."""
    queries_per_kv = problem.heads // problem.kv_heads
    counts = [count for count in range(1, tile_rows + 1) if queries_per_kv % count == 0]
    if quantized:  # a program must hold whole scale groups
        counts = [count for count in counts if count * problem.head_size % GROUP == 0]
    return max(counts)


def build(
    problem: AttentionProblem, device: Device, quantized: bool = False, page_size: int = PAGE_SIZE
) -> Run:
    kv_heads = problem.kv_heads
    size = problem.head_size
    v_size = problem.value_size
    queries_per_kv = problem.heads // kv_heads
    shape = {
        "KV_HEADS": kv_heads,
        "SIZE": size,
        "DIMS": padded(size),
        "V_SIZE": v_size,
        "V_DIMS": padded(v_size),
        "CHUNK": problem.chunk,
        "WINDOW": problem.window,
        "PTX": device.vendor == "nvidia",
    }
    prefill, decode = choose_tiles(problem, device)
    group_heads = _heads_per_group(problem, decode.rows, quantized)
    head_groups = problem.heads // group_heads
    merge_rows = next_power_of_two(group_heads)
    merge_registers = 64 * 32 * decode.warps  # 64 in each thread
    merge_at_once = min(max(merge_registers // (merge_rows * padded(v_size)), 1), 8)
    hardware_widens = problem.fp8_cache and problem.dtype != torch.float32 and device.capability >= 89
    paired = hardware_widens and not problem.latent and size >= 32

    def launch(
        q: Tensor,
        q_latent: Tensor | None,
        cache: KVCache,
        batch: PagedBatch,
        scale: float,
        sinks: Tensor | None = None,
    ) -> Tensor | Quantized:
        out = RowOutput.like(q, problem.heads * v_size, quantized, device)
        sequences = len(batch.lengths)
        shared = (
            q,
            q_latent,
            *cache_arguments(cache, device, writing=False),
            sinks,
            out.values,
            out.scale,
            *batch,
            scale * math.log2(math.e),
        )
        splits = count_splits(problem, device, decode, sequences, head_groups)
        parts = sequences * problem.heads * splits if splits > 1 else 1
        _decode[sequences * head_groups, splits](
            *shared,
            **shape,
            Parts=q.new_empty(parts * v_size, dtype=torch.float32),
            PartWeights=q.new_empty(parts, dtype=torch.float32),
            Arrivals=arrival_counters(q.device),
            HEAD_GROUPS=head_groups,
            GROUP_HEADS=group_heads,
            ROWS=decode.rows,
            KEYS=decode.keys,
            PAIRED=paired,
            PAGE=page_size,
            MERGE_ROWS=merge_rows,
            MERGE_AT_ONCE=merge_at_once,
            num_warps=decode.warps,
            num_stages=decode.stages,
            **overlapping(device),
        )
        if not problem.decode_only:
            tiles = len(q) * queries_per_kv // prefill.rows + sequences
            _prefill[(tiles * kv_heads * prefill.parts,)](
                *shared,
                **shape,
                sequences=sequences,
                QUERIES_PER_KV=queries_per_kv,
                ROWS=prefill.rows,
                KEYS=prefill.keys,
                PARTS=prefill.parts,
                num_warps=prefill.warps,
                num_stages=prefill.stages,
                **overlapping(device),
            )
        return out.result

    if problem.latent:
        return launch
    return lambda q, cache, batch, scale, chunk=None, window=None, sinks=None: launch(
        q, None, cache, batch, scale, sinks
    )


build_quantizing = partial(build, quantized=True)
# In sparse attention each query decodes over a page table of its own, which lists single cache slots.
build_sparse = partial(build, page_size=1)
