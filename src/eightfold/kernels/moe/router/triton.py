"""MoE routing in two Triton launches: the logits and top-k, then a counting sort by expert."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from eightfold.dispatch import Device, Run
from eightfold.kernels.common.arrivals import arrival_counters
from eightfold.kernels.common.fp8 import cdiv, next_power_of_two
from eightfold.kernels.common.triton import arrived_last, for_any_tensor_size, overlapping, pdl_wait
from eightfold.kernels.moe.router import op
from eightfold.kernels.moe.router.op import RouteProblem, Routes, Routing

LOWEST_SCORE = tl.constexpr(op.LOWEST_SCORE)
_FEW_TOKENS = 512
_SORTED_BY_A_WARP = 256  # the tokens that one warp of the sort handles at a time


@triton.jit
def _take_best(scores: tl.tensor) -> tl.tuple:
    """Along the last axis: the best score, and a mask that is true at its first occurrence."""
    LAST: tl.constexpr = len(scores.shape) - 1
    best, place = tl.max(scores, axis=LAST, return_indices=True, return_indices_tie_break_left=True)
    return best, tl.arange(0, scores.shape[LAST]) == tl.expand_dims(place, LAST)


@triton.jit
def _within_best_groups(
    scores: tl.tensor, GROUP_COLUMNS: tl.constexpr, KEPT_GROUPS: tl.constexpr
) -> tl.tensor:
    """Masks all but the best KEPT_GROUPS expert groups. A group's score is the sum of its best two."""
    grouped = tl.reshape(scores, (scores.shape[0], scores.shape[1] // GROUP_COLUMNS, GROUP_COLUMNS))
    best, at_best = _take_best(grouped)
    group_scores = best + tl.max(tl.where(at_best, -float("inf"), grouped), axis=2)
    kept = tl.zeros(group_scores.shape, tl.int1)
    for _ in tl.static_range(KEPT_GROUPS):
        kept |= _take_best(tl.where(kept, -float("inf"), group_scores))[1]
    return tl.reshape(tl.where(kept[:, :, None], grouped, -float("inf")), scores.shape)


@for_any_tensor_size
@triton.jit(do_not_specialize=["M"])
def _choose(
    X: tl.tensor,
    W: tl.tensor,
    Bias: tl.tensor,
    Experts: tl.tensor,
    Weights: tl.tensor,
    Choices: tl.tensor,
    PairsBefore: tl.tensor,
    Parts: tl.tensor,
    Arrivals: tl.tensor,
    M: int,
    K: tl.constexpr,
    TOP_K: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALIZE: tl.constexpr,
    FACTOR: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT_GROUPS: tl.constexpr,
    GROUP_EXPERTS: tl.constexpr,
    GROUP_COLUMNS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_K: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Programs split K, as one SM would be slow to read the whole weight. The last to finish takes the top-k.

    Each expert group is padded from GROUP_EXPERTS to GROUP_COLUMNS columns. Two outputs serve the sort:
    `Choices[expert, token]` is the expert's position in the token's top-k, or TOP_K if it was not chosen.
    `PairsBefore[expert, tile]` counts the tile's (token, expert) pairs that have a lower expert.
    """
    pdl_wait(OVERLAP)
    tile = tl.program_id(0)
    split = tl.program_id(1)
    splits = tl.num_programs(1)
    m = (tile * TILE_M + tl.arange(0, TILE_M)).to(tl.int64)[:, None]
    column = tl.arange(0, COLUMNS)
    is_expert = (column % GROUP_COLUMNS < GROUP_EXPERTS) & (column // GROUP_COLUMNS < GROUPS)
    expert = column // GROUP_COLUMNS * GROUP_EXPERTS + column % GROUP_COLUMNS

    part = tl.zeros((TILE_M, COLUMNS), tl.float32)
    for first in range(split * TILE_K, K, splits * TILE_K):
        k = tl.multiple_of(first, TILE_K) + tl.arange(0, TILE_K)[None, :]
        x = tl.load(X + m * K + k, mask=(m < M) & (k < K), other=0.0)
        w = tl.load(W + expert[:, None] * K + k, mask=is_expert[:, None] & (k < K), other=0.0)
        part = tl.dot(x, tl.trans(w), part, input_precision="ieee")
    Parts += m * splits * COLUMNS + column[None, :]
    tl.store(Parts + split * COLUMNS, part, mask=m < M)
    if splits == 1:
        tl.debug_barrier()
    elif not arrived_last(Arrivals + tile, splits):
        return
    # The trip through memory also puts each token in a single warp, which speeds up the reductions below.
    logits = tl.zeros((TILE_M, COLUMNS), tl.float32)
    for other in tl.static_range(MAX_SPLITS):
        logits += tl.load(
            Parts + other * COLUMNS, mask=(m < M) & (other < splits), other=0.0, cache_modifier=".cg"
        )

    if SIGMOID:
        activated = tl.sigmoid(logits)
    else:
        activated = tl.where(is_expert[None, :], logits, -float("inf"))
        activated = tl.exp(activated - tl.max(activated, axis=1)[:, None])
        activated /= tl.sum(activated, axis=1)[:, None]
    scores = logits if Bias is None else activated + tl.load(Bias + expert, mask=is_expert)[None, :]
    scores = tl.where(
        is_expert[None, :], tl.where(scores > LOWEST_SCORE, scores, LOWEST_SCORE), -float("inf")
    )
    if GROUPS > 1:
        scores = _within_best_groups(scores, GROUP_COLUMNS, KEPT_GROUPS)

    choice = tl.full((TILE_M, COLUMNS), TOP_K, tl.int32)
    for place in tl.static_range(TOP_K):
        choice = tl.where(_take_best(tl.where(choice == TOP_K, scores, -float("inf")))[1], place, choice)
    if NORMALIZE:
        activated /= tl.sum(tl.where(choice < TOP_K, activated, 0.0), axis=1)[:, None] + 1e-20
    chosen = (m < M) & (choice < TOP_K)
    tl.store(Experts + m * TOP_K + choice, expert[None, :], mask=chosen)
    tl.store(Weights + m * TOP_K + choice, activated * FACTOR, mask=chosen)

    tiles = tl.num_programs(0)
    tl.store(
        Choices + expert[None, :].to(tl.int64) * tiles * TILE_M + m,
        tl.where(chosen, choice, TOP_K),
        mask=is_expert[None, :],
    )
    counts = tl.sum(chosen.to(tl.int32), axis=0)
    tl.store(PairsBefore + expert * tiles + tile, tl.cumsum(counts, axis=0) - counts, mask=is_expert)


@for_any_tensor_size
@triton.jit(do_not_specialize=["M"])
def _sort(
    Choices: tl.tensor,
    PairsBefore: tl.tensor,
    Order: tl.tensor,
    Starts: tl.tensor,
    M: int,
    TOP_K: tl.constexpr,
    TILE_M: tl.constexpr,
    AT_ONCE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One program per expert counts the pairs of all lower experts, and then lists its own pairs in order."""
    pdl_wait(OVERLAP)
    expert = tl.program_id(0)
    tiles = tl.cdiv(M, TILE_M)
    before = tl.zeros((AT_ONCE,), tl.int32)
    for first in range(0, tiles, AT_ONCE):
        tile = first + tl.arange(0, AT_ONCE)
        before += tl.load(PairsBefore + expert * tiles + tile, mask=tile < tiles, other=0)
    place = tl.sum(before, axis=0)
    tl.store(Starts + expert, place)
    tl.store(Starts + tl.num_programs(0), M * TOP_K, mask=expert == 0)
    Choices += expert.to(tl.int64) * tiles * TILE_M
    for first in range(0, M, AT_ONCE):
        token = first + tl.arange(0, AT_ONCE)
        choice = tl.load(Choices + token, mask=token < tiles * TILE_M, other=TOP_K)
        own = (choice < TOP_K).to(tl.int32)
        tl.store(Order + place + tl.cumsum(own, axis=0) - 1, token * TOP_K + choice, mask=own == 1)
        place += tl.sum(own, axis=0)


def build(problem: RouteProblem, device: Device) -> Run:
    routing = problem.routing
    k = problem.width
    group_experts = problem.experts // routing.groups
    padded_groups = next_power_of_two(routing.groups)
    group_columns = max(next_power_of_two(group_experts), cdiv(16, padded_groups))
    columns = padded_groups * group_columns
    tensor_cores = problem.dtype != torch.float32 and device.capability != 75
    # Every tile of tokens reads the whole weight, so many tokens get tiles as tall as registers allow.
    tall = tensor_cores and problem.tokens.low > _FEW_TOKENS
    height = min(max(8192 // columns, 16), 64) if tall else 16
    max_splits = 256 // height
    sort_warps = 8 if tall else 1
    staged_rows = columns + height if tall else columns
    bytes_per_k = 4 * staged_rows * problem.dtype.itemsize
    depth = max(min(128 if tensor_cores else 32, device.shared_memory // bytes_per_k), 16)
    depth = next_power_of_two(depth + 1) // 2  # rounds down to a power of two
    constants = {
        "K": k,
        "TOP_K": routing.top_k,
        "SIGMOID": routing.sigmoid,
        "NORMALIZE": routing.normalize,
        "FACTOR": routing.factor,
        "GROUPS": routing.groups,
        "KEPT_GROUPS": routing.kept_groups,
        "GROUP_EXPERTS": group_experts,
        "GROUP_COLUMNS": group_columns,
        "COLUMNS": columns,
        "TILE_M": height,
        "TILE_K": depth,
        "MAX_SPLITS": max_splits,
    }

    def run(x: Tensor, weight: Tensor, bias: Tensor | None, _: Routing) -> Routes:
        m = len(x)
        tiles = cdiv(len(x), height)
        splits = min(max(device.sm_count // tiles, 1), cdiv(k, depth), max_splits)
        routes = Routes.empty(x, problem)
        choices = x.new_empty((problem.experts, tiles * height), dtype=torch.int16)
        before = x.new_empty((problem.experts, tiles), dtype=torch.int32)
        parts = x.new_empty((m, splits, columns), dtype=torch.float32)
        _choose[tiles, splits](
            x,
            weight,
            bias,
            routes.experts,
            routes.weights,
            choices,
            before,
            parts,
            arrival_counters(x.device),
            m,
            **constants,
            num_warps=8,
            num_stages=3 if columns <= 256 else 1,
            **overlapping(device),
        )
        _sort[(problem.experts,)](
            choices,
            before,
            routes.order,
            routes.starts,
            m,
            TOP_K=routing.top_k,
            TILE_M=height,
            AT_ONCE=sort_warps * _SORTED_BY_A_WARP,
            num_warps=sort_warps,
            **overlapping(device),
        )
        return routes

    return run
