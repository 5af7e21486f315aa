"""The Triton GEMM: one source for FP8 or float activations, FP8 or float weights, and one weight or experts.

Each step multiplies one tile of K and adds it, times its scales, to a float32 sum. That applies block
scales exactly, and keeps the sum out of Hopper's narrow FP8 accumulator.
"""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from eightfold.dispatch import Device, Run
from eightfold.kernels.common.arrivals import arrival_counters
from eightfold.kernels.common.fp8 import Quantized, cdiv, next_power_of_two
from eightfold.kernels.common.triton import GROUP, arrived_last, as_fnuz, decode, for_any_tensor_size
from eightfold.kernels.gemm.op import LinearProblem, as_linear, rows_and_experts
from eightfold.kernels.gemm.tiles import Tiling, candidates, choose_tiling, most_row_tiles

_BAND = tl.constexpr(8)  # this many row tiles run side by side, so that they share weight tiles in L2


@triton.jit
def _along_m(vector: tl.tensor, SWAP: tl.constexpr) -> tl.tensor:
    return tl.expand_dims(vector, 0 if SWAP else 1)


@triton.jit
def _along_n(vector: tl.tensor, SWAP: tl.constexpr) -> tl.tensor:
    return tl.expand_dims(vector, 1 if SWAP else 0)


@triton.jit
def find_expert(
    Starts: tl.tensor, experts: int, tile: tl.tensor, EXPERTS: tl.constexpr, TILE_M: tl.constexpr
) -> tl.tuple:
    """Finds a row tile's expert. Returns the expert, the tile's first row, and the end of the expert's rows.

    The grid is sized for the worst routing, so some tiles lie past the last expert's. Those get no rows.
    """
    expert = tl.arange(0, EXPERTS)
    start = tl.load(Starts + expert, mask=expert < experts, other=0)
    stop = tl.load(Starts + expert + 1, mask=expert < experts, other=0)
    tiles = tl.cdiv(stop - start, TILE_M)
    tile_in_expert = tile - (tl.cumsum(tiles, axis=0) - tiles)
    owns = (tile_in_expert >= 0) & (tile_in_expert < tiles)
    found = (
        tl.where(owns, expert, 0),
        tl.where(owns, start + tile_in_expert * TILE_M, 0),
        tl.where(owns, stop, 0),
    )
    return tl.reduce(found, 0, _add_triples)


@triton.jit
def _add_triples(a: int, b: int, c: int, more_a: int, more_b: int, more_c: int) -> tl.tuple:
    return a + more_a, b + more_b, c + more_c


@for_any_tensor_size
@triton.jit(
    do_not_specialize=["M", "experts", "x_scale_row", "x_scale_column"],
    do_not_specialize_on_alignment=["XScale"],
)
def _gemm(
    X: tl.tensor,
    XScale: tl.tensor,
    W: tl.tensor,
    WScale: tl.tensor,
    Bias: tl.tensor,
    Order: tl.tensor,
    Starts: tl.tensor,
    RowWeights: tl.tensor,
    Out: tl.tensor,
    Parts: tl.tensor,
    Arrivals: tl.tensor,
    M: int,
    experts: int,
    x_stride: int,
    x_scale_row: tl.tensor,
    x_scale_column: tl.tensor,
    w_stride: int,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    SPLITS: tl.constexpr,
    SWAP: tl.constexpr,
    STAGES: tl.constexpr,
    PTX: tl.constexpr,
    EXPERTS: tl.constexpr,
    SPREAD: tl.constexpr,
) -> None:
    """With experts, `Order` has the M output rows sorted by expert, and row m reads row m // SPREAD of x."""
    TILES_N: tl.constexpr = (N + TILE_N - 1) // TILE_N
    BLOCKS_K: tl.constexpr = (K + BLOCK_K - 1) // BLOCK_K
    STEPS_PER_BLOCK: tl.constexpr = (BLOCK_K + TILE_K - 1) // TILE_K
    STEPS: tl.constexpr = K // BLOCK_K * STEPS_PER_BLOCK + (K % BLOCK_K + TILE_K - 1) // TILE_K
    STEPS_PER_SPLIT: tl.constexpr = (STEPS + SPLITS - 1) // SPLITS
    # Whether the steps along K are contiguous. If not, the last step of each scale block is cut short.
    EVEN_STEPS: tl.constexpr = BLOCK_K % TILE_K == 0 or BLOCKS_K == 1

    tile = tl.program_id(0)
    split = tl.program_id(1)
    band_start = tile // (_BAND * TILES_N) * _BAND
    band_rows = tl.minimum(tl.num_programs(0) // TILES_N - band_start, _BAND)
    in_band = tile % (_BAND * TILES_N)
    first_n = in_band // band_rows * TILE_N
    row_tile = band_start + in_band % band_rows
    if Order is None:
        m = row_tile * TILE_M + tl.arange(0, TILE_M)
    else:
        expert, first_row, stop = find_expert(Starts, experts, row_tile, EXPERTS, TILE_M)
        if first_row == stop:
            return
        sorted_row = first_row + tl.arange(0, TILE_M)
        m = tl.load(Order + sorted_row, mask=sorted_row < stop, other=M)
        W += expert.to(tl.int64) * N * w_stride
        if Bias is not None:
            Bias += expert * N
        if WScale is not None:
            WScale += expert.to(tl.int64) * ((N + BLOCK_N - 1) // BLOCK_N * BLOCKS_K)
    n = first_n + tl.arange(0, TILE_N)
    # Rows past the weight's end read its last row again; their results are never stored.
    weight_row = n if N % TILE_N == 0 else tl.minimum(n, N - 1)
    XRows = X + (m // SPREAD).to(tl.int64)[:, None] * x_stride
    WRows = W + weight_row.to(tl.int64)[:, None] * w_stride
    ONE_WEIGHT_SCALE: tl.constexpr = BLOCK_N % TILE_N == 0 or BLOCK_N >= N
    if WScale is not None:
        WScale += (first_n if ONE_WEIGHT_SCALE else weight_row) // BLOCK_N * BLOCKS_K
    if XScale is not None:
        XScale += (tl.minimum(m, M - 1) // SPREAD).to(tl.int64) * x_scale_row

    total = tl.zeros((TILE_N if SWAP else TILE_M, TILE_M if SWAP else TILE_N), tl.float32)
    first_step = split * STEPS_PER_SPLIT
    for step in tl.range(first_step, tl.minimum(first_step + STEPS_PER_SPLIT, STEPS), num_stages=STAGES):
        block = step // STEPS_PER_BLOCK
        first_k = step * TILE_K if EVEN_STEPS else block * BLOCK_K + step % STEPS_PER_BLOCK * TILE_K
        k = first_k + tl.arange(0, TILE_K)[None, :]
        if EVEN_STEPS and K % TILE_K == 0:
            x = tl.load(XRows + k, mask=m[:, None] < M, other=0.0)
            w = tl.load(WRows + k)
        else:
            inside = k < (K if EVEN_STEPS else tl.minimum((block + 1) * BLOCK_K, K))
            x = tl.load(XRows + k, mask=(m[:, None] < M) & inside, other=0.0)
            w = tl.load(WRows + k, mask=inside, other=0.0)
        if x.dtype == tl.uint8:
            x = as_fnuz(x).to(tl.float8e4b8, bitcast=True)
            w = as_fnuz(w).to(tl.float8e4b8, bitcast=True)
        elif w.dtype == tl.uint8:
            w = decode(w, x.dtype, PTX)
        if SWAP:
            product = tl.dot(w, tl.trans(x), input_precision="ieee")
        else:
            product = tl.dot(x, tl.trans(w), input_precision="ieee")

        if WScale is not None:
            scale = tl.load(WScale + block)
            if not ONE_WEIGHT_SCALE:
                scale = _along_n(scale, SWAP)
            if XScale is not None:
                scale *= _along_m(tl.load(XScale + first_k // GROUP * x_scale_column.to(tl.int64)), SWAP)
            product *= scale
        total += product

    if X.dtype.element_ty == tl.uint8:
        total *= 4.0  # reading the codes as fnuz halved both operands

    offset = _along_m(m.to(tl.int64), SWAP) * N + _along_n(n, SWAP)
    stored = (_along_m(m, SWAP) < M) & (_along_n(n, SWAP) < N)
    if SPLITS > 1:
        tl.store(Parts + split * M * N + offset, total, mask=stored)
        if not arrived_last(Arrivals + tile, SPLITS):
            return
        total = tl.zeros_like(total)
        for part in tl.static_range(SPLITS):
            # ".cg" bypasses this SM's L1, which other SMs' stores do not update.
            total += tl.load(Parts + part * M * N + offset, mask=stored, other=0.0, cache_modifier=".cg")
    if Bias is not None:
        total += _along_n(tl.load(Bias + weight_row).to(tl.float32), SWAP)
    if RowWeights is not None:
        total *= _along_m(tl.load(RowWeights + m, mask=m < M), SWAP)
    tl.store(Out + offset, total, mask=stored)


class Gemm:
    """Launches the kernel with a fixed tiling. `experts` is the maximum that a call may have.

    `spread` is the number of output rows per row of x: top-k if x has a row per token, and otherwise 1.
    """

    def __init__(
        self,
        problem: LinearProblem,
        device: Device,
        fp8_dot: bool,
        experts: int = 1,
        spread: int = 1,
        tiling: Tiling | None = None,
    ) -> None:
        self._problem = problem
        self._device = device
        self._fp8_dot = fp8_dot
        tiles = tiling or choose_tiling(problem, device, fp8_dot)
        self._tiles = tiles
        n = problem.n
        k = problem.k
        block_n, block_k = problem.block or (n, k)
        self._constants = {
            "N": n,
            "K": k,
            "BLOCK_N": min(block_n, n),
            "BLOCK_K": min(block_k, k),
            "TILE_M": tiles.m,
            "TILE_N": tiles.n,
            "TILE_K": tiles.k,
            "SPLITS": tiles.splits,
            "SWAP": tiles.swap,
            "STAGES": tiles.stages,
            "PTX": device.vendor == "nvidia",
            "EXPERTS": next_power_of_two(experts),
            "SPREAD": spread,
        }

    def launch(
        self,
        x: Tensor | Quantized,
        weight: Tensor,
        scale: Tensor | None,
        bias: Tensor | None = None,
        order: Tensor | None = None,
        starts: Tensor | None = None,
        row_weights: Tensor | None = None,
    ) -> Tensor:
        tiles = self._tiles
        n = self._problem.n
        x_scale = None
        if isinstance(x, Quantized):
            x, x_scale = x
        m, experts = rows_and_experts(x, weight, order)
        if scale is not None and not (self._fp8_dot and self._device.fp8 == "e4m3"):
            # Triton has no e4m3 type on older cards, so the kernel gets bytes and converts them itself.
            weight = weight.view(torch.uint8)
            if self._fp8_dot:
                x = x.view(torch.uint8)
        out = x.new_empty((m, n), dtype=self._problem.dtype)
        parts = None
        arrivals = None
        if tiles.splits > 1:
            parts = x.new_empty((tiles.splits, m, n), dtype=torch.float32)
            arrivals = arrival_counters(x.device)
        x_scale_strides = (0, 0) if x_scale is None else x_scale.stride()
        _gemm[most_row_tiles(m, experts, tiles.m) * cdiv(n, tiles.n), tiles.splits](
            x,
            x_scale,
            weight,
            scale,
            bias,
            order,
            starts,
            row_weights,
            out,
            parts,
            arrivals,
            m,
            experts,
            x.stride(0),
            *x_scale_strides,
            weight.stride(-2),
            **self._constants,
            num_warps=tiles.warps,
            num_stages=tiles.stages,
            **self._device.triton_options,
        )
        return out


def build(problem: LinearProblem, device: Device, fp8_dot: bool = False, tiling: Tiling | None = None) -> Run:
    return as_linear(Gemm(problem, device, fp8_dot, tiling=tiling).launch)


build_w8a8 = partial(build, fp8_dot=True)
tilings = partial(candidates, fp8_dot=False)
tilings_w8a8 = partial(candidates, fp8_dot=True)
