"""4-bit weights in Triton: a GEMM that decodes each tile as it goes, and decoding for the vendor's GEMM."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from eightfold.dispatch import Device, Run
from eightfold.kernels.common.fp8 import cdiv, next_power_of_two
from eightfold.kernels.common.triton import for_any_tensor_size
from eightfold.kernels.gemm.four_bit.coding import Coding, table_on
from eightfold.kernels.gemm.four_bit.op import FourBitProblem, GroupedFourBitProblem
from eightfold.kernels.gemm.op import rows_and_experts
from eightfold.kernels.gemm.tiles import most_row_tiles
from eightfold.kernels.gemm.triton import find_expert
from eightfold.kernels.moe.op import as_grouped_linear

_BAND_BYTES = 64 * 2**20
_DECODE_ROWS = 8
_DECODE_COLUMNS = 256


@triton.jit
def _decoded(
    W: tl.tensor,
    Scale: tl.tensor,
    Table: tl.tensor,
    rows: tl.tensor,
    first_k: tl.tensor,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Decodes float32 [rows, WIDTH] from column `first_k`, a multiple of WIDTH. Values past K are zero."""
    byte = first_k // 2 + tl.arange(0, WIDTH // 2)[None, :]
    packed = tl.load(W + rows[:, None] * (K // 2) + byte, mask=byte < K // 2, other=0).to(tl.int32)
    Scales = Scale + rows[:, None] * (K // GROUP)
    if GROUP % WIDTH == 0:
        scale = tl.load(Scales + first_k // GROUP)
    else:
        scale = tl.load(Scales + byte // (GROUP // 2), mask=byte < K // 2, other=0.0)
    return tl.interleave(tl.load(Table + (packed >> 4)) * scale, tl.load(Table + (packed & 0xF)) * scale)


@for_any_tensor_size
@triton.jit(do_not_specialize=["M", "experts"])
def _gemm(
    X: tl.tensor,
    W: tl.tensor,
    Scale: tl.tensor,
    Table: tl.tensor,
    Bias: tl.tensor,
    Order: tl.tensor,
    Starts: tl.tensor,
    RowWeights: tl.tensor,
    Out: tl.tensor,
    M: int,
    experts: int,
    N: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    EXPERTS: tl.constexpr,
    SPREAD: tl.constexpr,
) -> None:
    TILES_N: tl.constexpr = (N + TILE_N - 1) // TILE_N
    row_tile = tl.program_id(0) // TILES_N
    n = tl.program_id(0) % TILES_N * TILE_N + tl.arange(0, TILE_N)
    rows = tl.minimum(n, N - 1).to(tl.int64)
    if Order is None:
        m = row_tile * TILE_M + tl.arange(0, TILE_M)
    else:
        expert, first, stop = find_expert(Starts, experts, row_tile, EXPERTS, TILE_M)
        if first == stop:
            return
        m = tl.load(Order + first + tl.arange(0, TILE_M), mask=tl.arange(0, TILE_M) < stop - first, other=M)
        rows += expert.to(tl.int64) * N
    tokens = m.to(tl.int64)[:, None]

    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    # Not pipelined, because then every table lookup would go through shared memory.
    for step in tl.range(0, (K + TILE_K - 1) // TILE_K, num_stages=1):
        k = step * TILE_K + tl.arange(0, TILE_K)[None, :]
        x = tl.load(X + tokens // SPREAD * K + k, mask=(tokens < M) & (k < K), other=0.0)
        w = _decoded(W, Scale, Table, rows, step * TILE_K, K, GROUP, TILE_K)
        total = tl.dot(x, tl.trans(w.to(x.dtype)), total, input_precision="ieee")
    if Bias is not None:
        total += tl.load(Bias + n, mask=n < N).to(tl.float32)[None, :]
    if RowWeights is not None:
        total *= tl.load(RowWeights + tokens, mask=tokens < M)
    tl.store(Out + tokens * N + n[None, :], total, mask=(tokens < M) & (n[None, :] < N))


def _launcher(problem: FourBitProblem, device: Device, max_experts: int = 1, spread: int = 1) -> Run:
    n = problem.n
    table, group = problem.coding
    height = min(max(next_power_of_two(problem.rows), 16), 128)
    if problem.dtype == torch.float32 or device.capability == 75:
        # These dots become plain multiply-adds, which spill registers on larger tiles.
        tile_m = min(height, 32)
        tile_n = 32
        tile_k = 32
    elif height == 16:
        tile_m = height
        tile_n = 16
        tile_k = 256
    else:
        tile_m = height
        tile_n = 64
        tile_k = 64
    constants = {
        "N": n,
        "K": problem.k,
        "GROUP": group,
        "TILE_M": tile_m,
        "TILE_N": tile_n,
        "TILE_K": tile_k,
        "EXPERTS": next_power_of_two(max_experts),
        "SPREAD": spread,
    }

    def launch(
        x: Tensor,
        weight: Tensor,
        scale: Tensor,
        bias: Tensor | None,
        order: Tensor | None = None,
        starts: Tensor | None = None,
        row_weights: Tensor | None = None,
    ) -> Tensor:
        m, experts = rows_and_experts(x, weight, order)
        out = x.new_empty((m, n))
        _gemm[(most_row_tiles(m, experts, tile_m) * cdiv(n, tile_n),)](
            x.contiguous(),
            weight,
            scale,
            table_on(table, x.device),
            bias,
            order,
            starts,
            row_weights,
            out,
            m,
            experts,
            **constants,
            **device.triton_options,
        )
        return out

    return launch


def build(problem: FourBitProblem, device: Device) -> Run:
    launch = _launcher(problem, device)
    return lambda x, weight, scale, coding, bias=None, out_dtype=None: launch(x, weight, scale, bias)


def build_grouped(problem: GroupedFourBitProblem, device: Device) -> Run:
    spread = problem.top_k if problem.x_per_token else 1
    return as_grouped_linear(_launcher(problem, device, problem.experts, spread))


@for_any_tensor_size
@triton.jit(do_not_specialize=["first_row", "count"])
def _decode_band(
    W: tl.tensor,
    Scale: tl.tensor,
    Table: tl.tensor,
    Band: tl.tensor,
    first_row: int,
    count: int,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    # Rows past the band's end repeat its last row, and store the same values again.
    rows = tl.minimum(tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT), count - 1).to(tl.int64)
    first_k = tl.program_id(1) * WIDTH
    k = first_k + tl.arange(0, WIDTH)[None, :]
    values = _decoded(W, Scale, Table, first_row + rows, first_k, K, GROUP, WIDTH)
    tl.store(Band + rows[:, None] * K + k, values, mask=k < K)


def build_blas(problem: FourBitProblem, device: Device) -> Run:
    """Decodes one band of rows at a time into scratch memory, so the weight itself stays in 4 bits."""
    n = problem.n
    k = problem.k
    bands = cdiv(n * k * problem.dtype.itemsize, _BAND_BYTES)
    height = min(cdiv(n, 128 * bands) * 128, n)

    def run(
        x: Tensor,
        weight: Tensor,
        scale: Tensor,
        coding: Coding,
        bias: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        out = x.new_empty((len(x), n))
        band = x.new_empty((height, k))
        table = table_on(coding.table, x.device)
        for first in range(0, n, height):
            count = min(height, n - first)
            grid = (cdiv(count, _DECODE_ROWS), cdiv(k, _DECODE_COLUMNS))
            _decode_band[grid](
                weight,
                scale,
                table,
                band,
                first,
                count,
                K=k,
                GROUP=coding.group,
                HEIGHT=_DECODE_ROWS,
                WIDTH=_DECODE_COLUMNS,
                **device.triton_options,
            )
            torch.mm(x, band[:count].T, out=out.narrow(1, first, count))
        return out if bias is None else out.add_(bias)

    return run
