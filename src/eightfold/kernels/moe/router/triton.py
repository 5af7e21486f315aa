"""MoE routing in Triton: the logits, the top-k, and a counting sort by expert.

With few tokens, one launch does the first two. With many, the logits get a launch of their own: their GEMM
wants tall tiles, and the top-k wants many short ones.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from eightfold.dispatch import Device, Run
from eightfold.kernels.common.arrivals import arrival_counters
from eightfold.kernels.common.fp8 import Quantized, cdiv, next_power_of_two
from eightfold.kernels.common.triton import (
    GROUP,
    RowOutput,
    arrived_last,
    for_any_tensor_size,
    overlapping,
    pdl_wait,
    store_row,
)
from eightfold.kernels.moe.router import op
from eightfold.kernels.moe.router.fused import NormRouteProblem, Routed
from eightfold.kernels.moe.router.op import RouteProblem, Routes, Routing
from eightfold.kernels.rowwise.triton import groups_and_warps, store_sum_and_norm

LOWEST_SCORE = tl.constexpr(op.LOWEST_SCORE)
_TAKEN = tl.constexpr(-(2**31) + 1)  # below the integer of any float
_FEW_TOKENS = 512
_SORTED_BY_A_WARP = 256  # tokens


@triton.jit
def _take_best(scores: tl.tensor) -> tl.tuple:
    """Along the last axis: the best score, and a mask that is true at its first occurrence."""
    LAST: tl.constexpr = len(scores.shape) - 1
    place = tl.arange(0, scores.shape[LAST])
    best = tl.max(scores, axis=LAST)
    first = tl.min(tl.where(scores == tl.expand_dims(best, LAST), place, scores.shape[LAST]), axis=LAST)
    return best, place == tl.expand_dims(first, LAST)


@triton.jit
def _as_ordered_integers(scores: tl.tensor) -> tl.tensor:
    """Integers in the same order as the floats. A warp finds the largest of them in one instruction."""
    bits = scores.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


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


@triton.jit
def _experts_by_column(
    GROUPS: tl.constexpr, GROUP_EXPERTS: tl.constexpr, GROUP_COLUMNS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    """Each column's expert, and whether it has one. A group is padded from GROUP_EXPERTS to GROUP_COLUMNS."""
    column = tl.arange(0, COLUMNS)
    is_expert = (column % GROUP_COLUMNS < GROUP_EXPERTS) & (column // GROUP_COLUMNS < GROUPS)
    return column // GROUP_COLUMNS * GROUP_EXPERTS + column % GROUP_COLUMNS, is_expert


@for_any_tensor_size
@triton.jit(do_not_specialize=["M"])
def _partial_logits(
    X: tl.tensor,
    W: tl.tensor,
    Parts: tl.tensor,
    M: int,
    K: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_EXPERTS: tl.constexpr,
    GROUP_COLUMNS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_K: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Fills `Parts[token, split, column]`. Programs split K, as one SM is slow to read the whole weight."""
    pdl_wait(OVERLAP)
    split = tl.program_id(1)
    splits = tl.num_programs(1)
    m = (tl.program_id(0) * TILE_M + tl.arange(0, TILE_M)).to(tl.int64)[:, None]
    expert, is_expert = _experts_by_column(GROUPS, GROUP_EXPERTS, GROUP_COLUMNS, COLUMNS)
    part = tl.zeros((TILE_M, COLUMNS), tl.float32)
    for first in range(split * TILE_K, K, splits * TILE_K):
        k = tl.multiple_of(first, TILE_K) + tl.arange(0, TILE_K)[None, :]
        x = tl.load(X + m * K + k, mask=(m < M) & (k < K), other=0.0)
        w = tl.load(W + expert[:, None] * K + k, mask=is_expert[:, None] & (k < K), other=0.0)
        part = tl.dot(x, tl.trans(w), part, input_precision="ieee")
    tl.store(Parts + (m * splits + split) * COLUMNS + tl.arange(0, COLUMNS)[None, :], part, mask=m < M)


@for_any_tensor_size
@triton.jit(do_not_specialize=["M", "splits"])
def _choose(
    X: tl.tensor,
    W: tl.tensor,
    Bias: tl.tensor,
    LogitBias: tl.tensor,
    Scales: tl.tensor,
    Experts: tl.tensor,
    Weights: tl.tensor,
    Choices: tl.tensor,
    PairsBefore: tl.tensor,
    Parts: tl.tensor,
    Arrivals: tl.tensor,
    M: int,
    splits: int,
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
    """The top-k. Given `X`, it first fills `Parts`, and the last split of a tile to finish goes on.

    Two outputs serve the sort:
    `Choices[expert, token]` is the expert's position in the token's top-k, or TOP_K if it was not chosen.
    `PairsBefore[expert, tile]` counts the tile's (token, expert) pairs that have a lower expert.
    """
    tile = tl.program_id(0)
    if X is None:
        pdl_wait(OVERLAP)
    else:
        _partial_logits(
            X, W, Parts, M, K, GROUPS, GROUP_EXPERTS, GROUP_COLUMNS, COLUMNS, TILE_M, TILE_K, OVERLAP
        )
        if splits == 1:
            tl.debug_barrier()
        elif not arrived_last(Arrivals + tile, splits):
            return
    m = (tile * TILE_M + tl.arange(0, TILE_M)).to(tl.int64)[:, None]
    expert, is_expert = _experts_by_column(GROUPS, GROUP_EXPERTS, GROUP_COLUMNS, COLUMNS)
    Parts += m * splits * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    # The trip through memory also puts each token in a single warp, which speeds up the reductions below.
    logits = tl.zeros((TILE_M, COLUMNS), tl.float32)
    for other in tl.static_range(MAX_SPLITS):
        logits += tl.load(
            Parts + other * COLUMNS, mask=(m < M) & (other < splits), other=0.0, cache_modifier=".cg"
        )
    if LogitBias is not None:
        logits += tl.load(LogitBias + expert, mask=is_expert, other=0.0)[None, :]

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
    keys = _as_ordered_integers(scores)
    for place in tl.static_range(TOP_K):
        _, at_best = _take_best(keys)
        choice = tl.where(at_best, place, choice)
        keys = tl.where(at_best, _TAKEN, keys)
    if NORMALIZE:
        activated /= tl.sum(tl.where(choice < TOP_K, activated, 0.0), axis=1)[:, None] + 1e-20
    if Scales is not None:
        activated *= tl.load(Scales + expert, mask=is_expert, other=0.0)[None, :]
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
    """A program lists, in order, one expert's pairs among AT_ONCE tokens."""
    pdl_wait(OVERLAP)
    expert = tl.program_id(0)
    experts = tl.num_programs(0)
    first_token = tl.program_id(1) * AT_ONCE
    tiles = tl.cdiv(M, TILE_M)
    token = first_token + tl.arange(0, AT_ONCE)
    Choices += expert.to(tl.int64) * tiles * TILE_M
    choice = tl.load(Choices + token, mask=token < tiles * TILE_M, other=TOP_K)

    # Before them come all the pairs of lower experts, and this expert's own in earlier tiles.
    before = tl.zeros((AT_ONCE,), tl.int32)
    for first in range(0, tiles, AT_ONCE):
        tile = first + tl.arange(0, AT_ONCE)
        row = expert + (tile * TILE_M < first_token).to(tl.int32)
        counts = tl.load(PairsBefore + row * tiles + tile, mask=(tile < tiles) & (row < experts), other=0)
        before += tl.where(row < experts, counts, TILE_M * TOP_K)  # an earlier tile is full
    place = tl.sum(before, axis=0)
    if first_token == 0:
        tl.store(Starts + expert, place)
        tl.store(Starts + experts, M * TOP_K, mask=expert == 0)
    own = (choice < TOP_K).to(tl.int32)
    tl.store(Order + place + tl.cumsum(own, axis=0) - 1, token * TOP_K + choice, mask=own == 1)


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
    top_k_height = 8 if tall else height
    max_splits = 8 if tall else 16
    sort_warps = 4 if tall else 1
    sorted_at_once = sort_warps * _SORTED_BY_A_WARP
    staged_rows = columns + height if tall else columns
    bytes_per_k = 4 * staged_rows * problem.dtype.itemsize
    depth = max(min(128 if tensor_cores else 32, device.shared_memory // bytes_per_k), 16)
    depth = next_power_of_two(depth + 1) // 2  # rounds down to a power of two
    stages = 4 if tall else 3
    shared = {
        "K": k,
        "GROUPS": routing.groups,
        "GROUP_EXPERTS": group_experts,
        "GROUP_COLUMNS": group_columns,
        "COLUMNS": columns,
        "TILE_K": depth,
        "num_stages": stages if columns <= 256 else 1,
        **overlapping(device),
    }

    def run(
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        _: Routing,
        logit_bias: Tensor | None = None,
        scales: Tensor | None = None,
    ) -> Routes:
        m = len(x)
        tiles = cdiv(m, top_k_height)
        splits = min(max(device.sm_count // cdiv(m, height), 1), cdiv(k, depth), max_splits)
        routes = Routes.empty(x, problem)
        choices = x.new_empty((problem.experts, tiles * top_k_height), dtype=torch.int16)
        before = x.new_empty((problem.experts, tiles), dtype=torch.int32)
        parts = x.new_empty((m, splits, columns), dtype=torch.float32)
        if tall:
            _partial_logits[cdiv(m, height), splits](
                x, weight, parts, m, TILE_M=height, num_warps=8, **shared
            )
        _choose[tiles, 1 if tall else splits](
            None if tall else x,
            weight,
            bias,
            logit_bias,
            scales,
            routes.experts,
            routes.weights,
            choices,
            before,
            parts,
            arrival_counters(x.device),
            m,
            splits,
            TOP_K=routing.top_k,
            SIGMOID=routing.sigmoid,
            NORMALIZE=routing.normalize,
            FACTOR=routing.factor,
            KEPT_GROUPS=routing.kept_groups,
            TILE_M=top_k_height,
            MAX_SPLITS=max_splits,
            num_warps=top_k_height // 2,
            **shared,
        )
        _sort[problem.experts, cdiv(m, sorted_at_once)](
            choices,
            before,
            routes.order,
            routes.starts,
            m,
            TOP_K=routing.top_k,
            TILE_M=top_k_height,
            AT_ONCE=sorted_at_once,
            num_warps=sort_warps,
            **overlapping(device),
        )
        return routes

    return run


@for_any_tensor_size
@triton.jit
def _add_norm_in_both_types(
    X: tl.tensor,
    Residual: tl.tensor,
    Weight: tl.tensor,
    Sum: tl.tensor,
    Normed: tl.tensor,
    Codes: tl.tensor,
    Scale: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The router reads the norm's result in 16 bits, and the experts read it in FP8."""
    row = tl.program_id(0).to(tl.int64)
    group = tl.arange(0, GROUPS)
    column = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    inside = column < WIDTH
    weight = tl.load(Weight + column, mask=inside, other=0.0)
    pdl_wait(OVERLAP)
    x = tl.load(X + row * WIDTH + column, mask=inside, other=0.0)
    residual = tl.load(Residual + row * WIDTH + column, mask=inside, other=0.0)
    normed = store_sum_and_norm(Sum, Normed, None, row, column, x, residual, weight, eps, WIDTH)
    store_row(Codes, Scale, row, group, normed, WIDTH)


def build_norm_route(problem: NormRouteProblem, device: Device) -> Run:
    route = build(problem, device)
    width = problem.width
    groups, warps = groups_and_warps(width)

    def run(
        x: Tensor,
        residual: Tensor,
        norm: Tensor,
        eps: float,
        router: Tensor,
        bias: Tensor | None,
        routing: Routing,
        quantizes: bool,
        logit_bias: Tensor | None = None,
    ) -> Routed:
        new_residual = torch.empty_like(x)
        normed = torch.empty_like(x)
        out = RowOutput.like(x, width, quantized=True, device=device)
        assert isinstance(out.result, Quantized)
        _add_norm_in_both_types[(len(x),)](
            x,
            residual,
            norm,
            new_residual,
            normed,
            out.values,
            out.scale,
            eps,
            WIDTH=width,
            GROUPS=groups,
            num_warps=warps,
            **overlapping(device),
        )
        return Routed(normed, out.result, new_residual, route(normed, router, bias, routing, logit_bias))

    return run
