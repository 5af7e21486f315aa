"""The indexer in Triton.

Choosing takes two launches. The first stores each query's scores, as integers that sort as the scores do.
The second searches for the k-th best, two bits at a time, and lists the tokens that reach it. Nothing is
sorted and nothing is atomic. A query that sees no more than k tokens skips both the scores and the search.

A row of scores has room for the whole context, since no launch may depend on the lengths. So a large step
goes in rounds, which reuse one buffer.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from eightfold.dispatch import Device, Run
from eightfold.kernels.attention.kv_cache import PagedBatch
from eightfold.kernels.attention.online_softmax import PAGE_SIZE
from eightfold.kernels.attention.rope.op import Rotation
from eightfold.kernels.attention.tiles import Tile, padded
from eightfold.kernels.common.fp8 import cdiv, next_power_of_two
from eightfold.kernels.common.triton import for_any_tensor_size, overlapping, pdl_wait
from eightfold.kernels.indexer.op import IndexProblem, LayerNorm

_HEADS_PER_PROGRAM = 16
_SCORES_AT_ONCE = 2**26  # 256 MiB
_PROGRAMS_PER_SM = 8  # of the kernel that scores
_SEARCH_TILE = 8192
_SEARCH_WARPS = 16
_SEQUENCES_AT_ONCE = tl.constexpr(256)
_LOWEST = tl.constexpr(-(2**31))
_LARGEST_FLOAT = tl.constexpr(torch.finfo(torch.float32).max)


@triton.jit
def _partner_of(dim: tl.tensor, ROTARY: tl.constexpr, INTERLEAVED: tl.constexpr) -> tl.tensor:
    """The other value of a rotary pair. It is meaningless from ROTARY on."""
    return dim ^ 1 if INTERLEAVED else (dim + ROTARY // 2) % ROTARY


@triton.jit
def _turned(
    own: tl.tensor,
    partner: tl.tensor,
    Angles: tl.tensor,
    dim: tl.tensor,
    ROTARY: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tensor:
    """Rope on a head's first ROTARY values."""
    HALF: tl.constexpr = ROTARY // 2
    pair = dim // 2 if INTERLEAVED else dim % HALF
    is_low = dim % 2 == 0 if INTERLEAVED else dim < HALF
    cos = tl.load(Angles + pair, mask=dim < ROTARY, other=1.0)
    sin = tl.load(Angles + HALF + pair, mask=dim < ROTARY, other=0.0)
    return own * cos + partner * tl.where(is_low, -sin, sin)


@triton.jit
def _load_float(Source: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(Source, mask=mask, other=0.0).to(tl.float32)


@for_any_tensor_size
@triton.jit
def _cache(
    Q: tl.tensor,
    Key: tl.tensor,
    NormWeight: tl.tensor,
    NormBias: tl.tensor,
    eps: float,
    CosSin: tl.tensor,
    Positions: tl.tensor,
    Slots: tl.tensor,
    IndexKeys: tl.tensor,
    Out: tl.tensor,
    HEADS: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    DIMS: tl.constexpr,
    ROTARY: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Each program turns some of one token's query heads. The token's first program also caches its key."""
    pdl_wait(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    Angles = CosSin + tl.load(Positions + token).to(tl.int64) * ROTARY

    head = (tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS))[:, None]
    column = tl.arange(0, DIMS)[None, :]
    head_start = (token * HEADS + head) * SIZE
    in_query = (head < HEADS) & (column < SIZE)
    q = _load_float(Q + head_start + column, in_query)
    QPartner = Q + head_start + _partner_of(column, ROTARY, INTERLEAVED)
    q_partner = _load_float(QPartner, in_query & (column < ROTARY))
    tl.store(Out + head_start + column, _turned(q, q_partner, Angles, column, ROTARY, INTERLEAVED), in_query)

    slot = tl.load(Slots + token).to(tl.int64)
    if (tl.program_id(1) == 0) & (slot >= 0):
        dim = tl.arange(0, DIMS)
        other_dim = _partner_of(dim, ROTARY, INTERLEAVED)
        inside = dim < SIZE
        turns = dim < ROTARY
        key = _load_float(Key + token * SIZE + dim, inside)
        mean = tl.sum(key, axis=0) / SIZE
        centered = tl.where(inside, key - mean, 0.0)
        factor = tl.rsqrt(tl.sum(centered * centered, axis=0) / SIZE + eps)
        own = centered * factor * _load_float(NormWeight + dim, inside) + _load_float(NormBias + dim, inside)
        partner = (_load_float(Key + token * SIZE + other_dim, turns) - mean) * factor
        partner *= _load_float(NormWeight + other_dim, turns)
        partner += _load_float(NormBias + other_dim, turns)
        turned = _turned(own, partner, Angles, dim, ROTARY, INTERLEAVED)
        tl.store(IndexKeys + slot * SIZE + dim, turned, mask=inside)


@triton.jit
def _visible_tokens(
    row: tl.tensor, QueryStart: tl.tensor, Lengths: tl.tensor, PageStart: tl.tensor, sequences: tl.tensor
) -> tl.tuple:
    """How many tokens the query in `row` sees, which is 0 for padding, and where its page table starts."""
    sequence = -1
    for first in range(0, sequences, _SEQUENCES_AT_ONCE):
        candidate = first + tl.arange(0, _SEQUENCES_AT_ONCE)
        listed = candidate < sequences
        start = tl.load(QueryStart + candidate, mask=listed, other=0)
        sequence += tl.sum((listed & (start <= row)).to(tl.int32), axis=0)
    later_rows = tl.load(QueryStart + sequence + 1) - 1 - row
    return tl.maximum(tl.load(Lengths + sequence) - later_rows, 0), tl.load(PageStart + sequence)


@triton.jit
def _slots_of(Pages: tl.tensor, position: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(Pages + position // PAGE_SIZE, mask=mask, other=0) * PAGE_SIZE + position % PAGE_SIZE


@triton.jit
def _as_sortable(scores: tl.tensor) -> tl.tensor:
    """Integers in the order of these floats. The two zeros are equal, and NaN is the largest."""
    scores = tl.where(scores < _LARGEST_FLOAT, scores, _LARGEST_FLOAT)
    bits = scores.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@for_any_tensor_size
@triton.jit(do_not_specialize=["sequences", "first_row", "context"])
def _score(
    Q: tl.tensor,
    Weights: tl.tensor,
    IndexKeys: tl.tensor,
    Scores: tl.tensor,
    QueryStart: tl.tensor,
    Lengths: tl.tensor,
    PageStart: tl.tensor,
    Pages: tl.tensor,
    sequences: int,
    first_row: int,
    context: int,
    TOP_K: tl.constexpr,
    HEADS: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    DIMS: tl.constexpr,
    KEYS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Each program scores one split of one query's keys."""
    pdl_wait(OVERLAP)
    row = first_row + tl.program_id(0)
    visible, page_start = _visible_tokens(row, QueryStart, Lengths, PageStart, sequences)
    keys_per_split = tl.cdiv(visible, tl.num_programs(1) * KEYS) * KEYS
    start = tl.program_id(1) * keys_per_split
    stop = tl.minimum(start + keys_per_split, visible)
    if (visible <= TOP_K) | (start >= stop):
        return

    head = tl.arange(0, TILE_HEADS)
    dim = tl.arange(0, DIMS)[None, :]
    own_head = row.to(tl.int64) * HEADS + head
    q = tl.load(Q + own_head[:, None] * SIZE + dim, mask=(head < HEADS)[:, None] & (dim < SIZE), other=0.0)
    weights = _load_float(Weights + own_head, head < HEADS)
    Pages += page_start
    Scores += tl.program_id(0).to(tl.int64) * context
    for first in range(start, stop, KEYS):
        position = first + tl.arange(0, KEYS)
        seen = position < stop
        slot = _slots_of(Pages, position, seen).to(tl.int64)
        keys = tl.load(IndexKeys + slot[:, None] * SIZE + dim, mask=seen[:, None] & (dim < SIZE), other=0.0)
        # With the keys as rows, the sum over the heads stays inside a warp.
        dots = tl.dot(keys, tl.trans(q), input_precision="ieee")
        scores = tl.sum(tl.where(dots < 0, 0.0, dots) * weights[None, :], axis=1)  # it keeps a NaN
        tl.store(Scores + position, _as_sortable(scores), mask=seen)


@triton.jit
def _find_threshold(
    Scores: tl.tensor, visible: tl.tensor, TOP_K: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """The TOP_K best are all scores above the threshold, and at most `room` that equal it. Returns both.

    Each pass cuts the range that holds the k-th best score in four. `reached` counts the scores from the
    range's start on, and `beyond` those past its end. The search stops early if exactly TOP_K are reached.
    """
    threshold = tl.full((), _LOWEST, tl.int32)
    quarter = tl.full((), 2**30, tl.int32)
    reached = visible
    beyond = tl.full((), 0, tl.int32)
    while (quarter > 0) & (reached > TOP_K):
        low = threshold + quarter
        middle = low + quarter
        high = middle + quarter
        at_low = tl.zeros((TILE,), tl.int32)
        at_middle = tl.zeros((TILE,), tl.int32)
        at_high = tl.zeros((TILE,), tl.int32)
        for first in range(0, visible, TILE):
            position = first + tl.arange(0, TILE)
            seen = position < visible
            scores = tl.load(Scores + position, mask=seen, other=0)
            at_low += (seen & (scores >= low)).to(tl.int32)
            at_middle += (seen & (scores >= middle)).to(tl.int32)
            at_high += (seen & (scores >= high)).to(tl.int32)
        reach_low = tl.sum(at_low, axis=0)
        reach_middle = tl.sum(at_middle, axis=0)
        reach_high = tl.sum(at_high, axis=0)
        threshold, reached, beyond = _narrowed(threshold, reached, beyond, low, reach_low, TOP_K)
        threshold, reached, beyond = _narrowed(threshold, reached, beyond, middle, reach_middle, TOP_K)
        threshold, reached, beyond = _narrowed(threshold, reached, beyond, high, reach_high, TOP_K)
        quarter = quarter // 4
    return threshold, TOP_K - beyond


@triton.jit
def _narrowed(
    threshold: tl.tensor,
    reached: tl.tensor,
    beyond: tl.tensor,
    cut: tl.tensor,
    count: tl.tensor,
    TOP_K: tl.constexpr,
) -> tl.tuple:
    """The search's state, given that `count` scores reach `cut`. Cuts must come in ascending order."""
    is_enough = count >= TOP_K
    return (
        tl.where(is_enough, cut, threshold),
        tl.where(is_enough, count, reached),
        tl.where(is_enough, beyond, tl.maximum(beyond, count)),
    )


@for_any_tensor_size
@triton.jit(do_not_specialize=["sequences", "first_row", "context"])
def _choose(
    Scores: tl.tensor,
    QueryStart: tl.tensor,
    Lengths: tl.tensor,
    PageStart: tl.tensor,
    Pages: tl.tensor,
    OutQueryStart: tl.tensor,
    OutLengths: tl.tensor,
    OutPageStart: tl.tensor,
    OutSlots: tl.tensor,
    sequences: int,
    first_row: int,
    context: int,
    TOP_K: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Each program lists one query's tokens, in the order of their positions."""
    pdl_wait(OVERLAP)
    row = first_row + tl.program_id(0)
    visible, page_start = _visible_tokens(row, QueryStart, Lengths, PageStart, sequences)
    tl.store(OutQueryStart + row, 0, mask=row == 0)
    tl.store(OutQueryStart + row + 1, row + 1)
    tl.store(OutLengths + row, tl.minimum(visible, TOP_K))
    tl.store(OutPageStart + row, row * TOP_K)
    Pages += page_start
    Scores += tl.program_id(0).to(tl.int64) * context
    OutSlots += row.to(tl.int64) * TOP_K

    if visible <= TOP_K:
        for start in range(0, TOP_K, TILE):
            place = start + tl.arange(0, TILE)
            slots = tl.where(place < visible, _slots_of(Pages, place, place < visible), -1)
            tl.store(OutSlots + place, slots, mask=place < TOP_K)
    else:
        threshold, room = _find_threshold(Scores, visible, TOP_K, TILE)
        listed = 0
        for first in range(0, visible, TILE):
            position = first + tl.arange(0, TILE)
            seen = position < visible
            scores = tl.load(Scores + position, mask=seen, other=0)
            ties = (seen & (scores == threshold)).to(tl.int32)
            is_chosen = (seen & (scores > threshold)) | ((ties == 1) & (tl.cumsum(ties, axis=0) <= room))
            chosen = is_chosen.to(tl.int32)
            target = listed + tl.cumsum(chosen, axis=0) - 1
            tl.store(OutSlots + target, _slots_of(Pages, position, is_chosen), is_chosen & (target < TOP_K))
            room -= tl.sum(ties, axis=0)
            listed += tl.sum(chosen, axis=0)


def build_cache(problem: IndexProblem, device: Device) -> Run:
    heads = problem.heads
    shape = {
        "HEADS": heads,
        "TILE_HEADS": _HEADS_PER_PROGRAM,
        "SIZE": problem.head_size,
        "DIMS": next_power_of_two(problem.head_size),
        "ROTARY": problem.rotary_size,
        "INTERLEAVED": problem.interleaved,
    }

    def run(
        q: Tensor,
        key: Tensor,
        norm: LayerNorm,
        rotation: Rotation,
        positions: Tensor,
        slots: Tensor,
        index_keys: Tensor,
    ) -> Tensor:
        out = q.new_empty((len(q), heads, problem.head_size))
        _cache[len(q), cdiv(heads, _HEADS_PER_PROGRAM)](
            q, key, *norm, rotation.cos_sin, positions, slots, index_keys, out, **shape, **overlapping(device)
        )
        return out

    return run


def _score_tile(problem: IndexProblem, device: Device) -> Tile:
    """Its rows are a query's heads, which must all fit."""
    heads = padded(problem.heads)
    row_bytes = padded(problem.head_size) * problem.dtype.itemsize
    has_matrix_instructions = problem.dtype != torch.float32 and device.capability != 75
    # Three stages keep two tiles of keys in shared memory. The third tile's worth is for the sum.
    if has_matrix_instructions and (heads + 3 * 64) * row_bytes <= device.shared_memory:
        return Tile(heads, keys=64, warps=4, stages=3)
    return Tile(heads, keys=16, warps=4, stages=1)


def build_top_k(problem: IndexProblem, device: Device) -> Run:
    tile = _score_tile(problem, device)
    scoring = {
        "HEADS": problem.heads,
        "TILE_HEADS": tile.rows,
        "SIZE": problem.head_size,
        "DIMS": padded(problem.head_size),
        "KEYS": tile.keys,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
    }
    # Listing a whole tile's tokens would fill 64 KiB of shared memory.
    search_tile = _SEARCH_TILE if device.shared_memory > 2**16 else _SEARCH_TILE // 2
    choosing = {"TILE": search_tile, "num_warps": _SEARCH_WARPS, "num_stages": 1}

    def run(
        q: Tensor, weights: Tensor, index_keys: Tensor, batch: PagedBatch, top_k: int, context: int
    ) -> PagedBatch:
        tokens = len(q)
        sizes = tokens + 1, tokens, tokens, tokens * top_k
        chosen = PagedBatch(*(q.new_empty(size, dtype=torch.int32) for size in sizes))
        round_rows = min(max(_SCORES_AT_ONCE // context, 1), tokens)
        scores = q.new_empty((round_rows, context), dtype=torch.int32)
        for first_row in range(0, tokens, round_rows):
            rows = min(round_rows, tokens - first_row)
            splits = min(cdiv(_PROGRAMS_PER_SM * device.sm_count, rows), cdiv(context, 2 * tile.keys))
            shared = len(batch.lengths), first_row, context, top_k
            _score[rows, splits](
                q, weights, index_keys, scores, *batch, *shared, **scoring, **overlapping(device)
            )
            _choose[(rows,)](scores, *batch, *chosen, *shared, **choosing, **overlapping(device))
        return chosen

    return run
