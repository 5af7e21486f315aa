"""Routing in two Triton launches: logits with the choice of experts, then a counting sort."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from eightfold.dispatch import Device, Run
from eightfold.kernels.common.arrivals import arrival_counters
from eightfold.kernels.common.fp8 import cdiv, next_power_of_two
from eightfold.kernels.common.triton import arrived_last, for_any_tensor_size, overlapping, pdl_wait
from eightfold.kernels.moe.router import op as route
from eightfold.kernels.moe.router.op import RouteProblem, Routes, Routing

LOWEST_SCORE = tl.constexpr(route.LOWEST_SCORE)
_FEW_TOKENS = 512
_SORTED_BY_A_WARP = 256


@triton.jit
def _take_best(scores: tl.tensor) -> tl.tuple:
    """Along the last axis: the best score, and a mask that is true at the first place that has it."""
    LAST: tl.constexpr = len(scores.shape) - 1
    best, place = tl.max(scores, axis=LAST, return_indices=True, return_indices_tie_break_left=True)
    return best, tl.arange(0, scores.shape[LAST]) == tl.expand_dims(place, LAST)


@triton.jit
def _within_best_groups(scores: tl.tensor, SLOTS: tl.constexpr, KEPT: tl.constexpr) -> tl.tensor:
    grouped = tl.reshape(scores, (scores.shape[0], scores.shape[1] // SLOTS, SLOTS))
    best, at_best = _take_best(grouped)
    merits = best + tl.max(tl.where(at_best, -float("inf"), grouped), axis=2)
    kept = tl.zeros(merits.shape, tl.int1)
    for _ in tl.static_range(KEPT):
        kept |= _take_best(tl.where(kept, -float("inf"), merits))[1]
    return tl.reshape(tl.where(kept[:, :, None], grouped, -float("inf")), scores.shape)


@for_any_tensor_size
@triton.jit(do_not_specialize=["M"])
def _choose(
    X: tl.tensor,
    W: tl.tensor,
    Bias: tl.tensor,
    Experts: tl.tensor,
    Weights: tl.tensor,
    Ranks: tl.tensor,
    Before: tl.tensor,
    Parts: tl.tensor,
    Arrivals: tl.tensor,
    M: int,
    K: tl.constexpr,
    TOP_K: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALIZE: tl.constexpr,
    FACTOR: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT: tl.constexpr,
    MEMBERS: tl.constexpr,
    SLOTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_K: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Programs split K, as one SM would be slow to read the whole weight; the last to finish chooses.

    A group's MEMBERS experts take the first of its SLOTS columns. For the sort, each expert has a row of
    `Ranks`, with its place among each token's choices or else TOP_K, and a row of `Before`, which counts each
    tile's pairs that have lower experts.
    """
    pdl_wait(OVERLAP)
    tile, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    m = (tile * TILE_M + tl.arange(0, TILE_M)).to(tl.int64)[:, None]
    column = tl.arange(0, COLUMNS)
    real = (column % SLOTS < MEMBERS) & (column // SLOTS < GROUPS)
    expert = column // SLOTS * MEMBERS + column % SLOTS

    part = tl.zeros((TILE_M, COLUMNS), tl.float32)
    for first in range(split * TILE_K, K, splits * TILE_K):
        k = tl.multiple_of(first, TILE_K) + tl.arange(0, TILE_K)[None, :]
        x = tl.load(X + m * K + k, mask=(m < M) & (k < K), other=0.0)
        w = tl.load(W + expert[:, None] * K + k, mask=real[:, None] & (k < K), other=0.0)
        part = tl.dot(x, tl.trans(w), part, input_precision="ieee")
    Parts += m * splits * COLUMNS + column[None, :]
    tl.store(Parts + split * COLUMNS, part, mask=m < M)
    if splits == 1:
        tl.debug_barrier()
    elif not arrived_last(Arrivals + tile, splits):
        return
    # Coming back through memory also puts each token in one warp, which the reductions below want.
    logits = tl.zeros((TILE_M, COLUMNS), tl.float32)
    for other in tl.static_range(MOST_SPLITS):
        logits += tl.load(
            Parts + other * COLUMNS, mask=(m < M) & (other < splits), other=0.0, cache_modifier=".cg"
        )

    if SIGMOID:
        activated = tl.sigmoid(logits)
    else:
        activated = tl.where(real[None, :], logits, -float("inf"))
        activated = tl.exp(activated - tl.max(activated, axis=1)[:, None])
        activated /= tl.sum(activated, axis=1)[:, None]
    scores = logits if Bias is None else activated + tl.load(Bias + expert, mask=real)[None, :]
    scores = tl.where(real[None, :], tl.where(scores > LOWEST_SCORE, scores, LOWEST_SCORE), -float("inf"))
    if GROUPS > 1:
        scores = _within_best_groups(scores, SLOTS, KEPT)

    rank = tl.full((TILE_M, COLUMNS), TOP_K, tl.int32)
    for place in tl.static_range(TOP_K):
        rank = tl.where(_take_best(tl.where(rank == TOP_K, scores, -float("inf")))[1], place, rank)
    if NORMALIZE:
        activated /= tl.sum(tl.where(rank < TOP_K, activated, 0.0), axis=1)[:, None] + 1e-20
    chosen = (m < M) & (rank < TOP_K)
    tl.store(Experts + m * TOP_K + rank, expert[None, :], mask=chosen)
    tl.store(Weights + m * TOP_K + rank, activated * FACTOR, mask=chosen)

    tiles = tl.num_programs(0)
    tl.store(
        Ranks + expert[None, :].to(tl.int64) * tiles * TILE_M + m,
        tl.where(chosen, rank, TOP_K),
        mask=real[None, :],
    )
    counts = tl.sum(chosen.to(tl.int32), axis=0)
    tl.store(Before + expert * tiles + tile, tl.cumsum(counts, axis=0) - counts, mask=real)


@for_any_tensor_size
@triton.jit(do_not_specialize=["M"])
def _sort(
    Ranks: tl.tensor,
    Before: tl.tensor,
    Order: tl.tensor,
    Starts: tl.tensor,
    M: int,
    TOP_K: tl.constexpr,
    TILE_M: tl.constexpr,
    AT_ONCE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program counts the pairs that go before one expert's, then lists that expert's in order."""
    pdl_wait(OVERLAP)
    expert, tiles = tl.program_id(0), tl.cdiv(M, TILE_M)
    before = tl.zeros((AT_ONCE,), tl.int32)
    for first in range(0, tiles, AT_ONCE):
        tile = first + tl.arange(0, AT_ONCE)
        before += tl.load(Before + expert * tiles + tile, mask=tile < tiles, other=0)
    place = tl.sum(before, axis=0)
    tl.store(Starts + expert, place)
    tl.store(Starts + tl.num_programs(0), M * TOP_K, mask=expert == 0)
    Ranks += expert.to(tl.int64) * tiles * TILE_M
    for first in range(0, M, AT_ONCE):
        token = first + tl.arange(0, AT_ONCE)
        rank = tl.load(Ranks + token, mask=token < tiles * TILE_M, other=TOP_K)
        own = (rank < TOP_K).to(tl.int32)
        tl.store(Order + place + tl.cumsum(own, axis=0) - 1, token * TOP_K + rank, mask=own == 1)
        place += tl.sum(own, axis=0)


def build(problem: RouteProblem, device: Device) -> Run:
    routing, k = problem.routing, problem.width
    members, groups = problem.experts // routing.groups, next_power_of_two(routing.groups)
    slots = max(next_power_of_two(members), cdiv(16, groups))
    columns = groups * slots
    tensor_cores = problem.dtype != torch.float32 and device.capability != 75
    # Every tile of tokens reads the whole weight, so many tokens get tiles as tall as registers allow.
    tall = tensor_cores and problem.tokens.low > _FEW_TOKENS
    height = min(max(8192 // columns, 16), 64) if tall else 16
    most_splits, sort_warps = 256 // height, 8 if tall else 1
    staged = 4 * (columns + height * tall) * problem.dtype.itemsize
    depth = max(min(128 if tensor_cores else 32, device.shared_memory // staged), 16)
    depth = next_power_of_two(depth + 1) // 2
    constants = k, *routing, members, slots, columns, height, depth, most_splits

    def run(x: Tensor, weight: Tensor, bias: Tensor | None, _: Routing) -> Routes:
        m, tiles = len(x), cdiv(len(x), height)
        splits = min(max(device.sm_count // tiles, 1), cdiv(k, depth), most_splits)
        routes = Routes.empty(x, problem)
        ranks = x.new_empty((problem.experts, tiles * height), dtype=torch.int16)
        before = x.new_empty((problem.experts, tiles), dtype=torch.int32)
        parts = x.new_empty((m, splits, columns), dtype=torch.float32)
        _choose[tiles, splits](
            *(x, weight, bias, routes.experts, routes.weights, ranks, before, parts),
            *(arrival_counters(x.device), m, *constants),
            num_warps=8,
            num_stages=3 if columns <= 256 else 1,
            **overlapping(device),
        )
        _sort[(problem.experts,)](
            *(
                ranks,
                before,
                routes.order,
                routes.starts,
                m,
                routing.top_k,
                height,
                sort_warps * _SORTED_BY_A_WARP,
            ),
            num_warps=sort_warps,
            **overlapping(device),
        )
        return routes

    return run
