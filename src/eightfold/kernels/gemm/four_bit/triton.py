"""4-bit weights in Triton: a GEMM that decodes each tile as it goes, and decoding for the vendor's GEMM."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from eightfold.dispatch import Device, Run
from eightfold.kernels.common.fp8 import FP8, cdiv, next_power_of_two
from eightfold.kernels.common.triton import decode, for_any_tensor_size
from eightfold.kernels.gemm.four_bit.codes import E2M1, table_on
from eightfold.kernels.gemm.op import LinearProblem, as_linear, rows_and_experts
from eightfold.kernels.gemm.tiles import most_row_tiles
from eightfold.kernels.gemm.triton import find_expert
from eightfold.kernels.gemm.weight import E8M0, Weight, WeightFormat
from eightfold.kernels.moe.op import GroupedProblem, as_grouped_linear

_DECODE_ROWS = 8
_DECODE_COLUMNS = 256


def _format_constants(format: WeightFormat) -> dict[str, object]:
    element = "integer" if format.is_integer else "e2m1" if format.table == E2M1 else "table"
    scale_type = {FP8: "e4m3", E8M0: "e8m0"}.get(format.scale_dtype, "float")
    return {"GROUP": format.group, "ELEMENT": element, "SCALE_TYPE": scale_type}


def _weight_tensors(weight: Weight) -> tuple[Tensor | None, ...]:
    """The kernels' `W`, `Scale`, `ZeroPoints`, `GlobalScale` and `Table`."""
    format, codes, scale, zero_points, global_scale = weight
    assert format.table is not None and scale is not None
    if scale.dtype == FP8:
        scale = scale.view(torch.uint8)  # Triton has no e4m3 type on older cards
    return codes, scale, zero_points, global_scale, table_on(format.table, codes.device)


@triton.jit
def _code_values(codes: tl.tensor, Table: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    """int32 codes to float32. An integer's zero point is not yet subtracted."""
    if ELEMENT == "integer":
        # The last bits of 2^23 count in ones. This is much cheaper than a conversion.
        values = (codes | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0
    elif ELEMENT == "e2m1":
        # The same bits in float16's places. The factor makes up the difference in exponent bias.
        half = (((codes & 8) << 12) | ((codes & 7) << 9)).to(tl.uint16).to(tl.float16, bitcast=True)
        values = half.to(tl.float32) * 16384.0
    else:
        values = tl.load(Table + codes)
    return values


@triton.jit
def _scale_values(stored: tl.tensor, SCALE_TYPE: tl.constexpr) -> tl.tensor:
    if SCALE_TYPE == "e4m3":
        values = decode(stored, tl.float32, False)
    elif SCALE_TYPE == "e8m0":
        values = (stored.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    else:
        values = stored.to(tl.float32)
    return values


@triton.jit
def _for_each_byte(
    Grid: tl.tensor,
    rows: tl.tensor,
    first_k: tl.tensor,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    SCALE_TYPE: tl.constexpr,
) -> tl.tensor:
    """Scales or zero points in float32, to broadcast over a tile's bytes. Those past K are zero."""
    Grid += rows[:, None] * (K // GROUP)
    if GROUP % WIDTH == 0:
        values = _scale_values(tl.load(Grid + first_k // GROUP), SCALE_TYPE)
    elif WIDTH % GROUP == 0:
        group = first_k // GROUP + tl.arange(0, WIDTH // GROUP)[None, :]
        values = _scale_values(tl.load(Grid + group, mask=group < K // GROUP, other=0), SCALE_TYPE)
        values = tl.broadcast_to(values[:, :, None], (rows.shape[0], WIDTH // GROUP, GROUP // 2))
        values = tl.reshape(values, (rows.shape[0], WIDTH // 2))
    else:
        group = (first_k + 2 * tl.arange(0, WIDTH // 2)[None, :]) // GROUP
        values = _scale_values(tl.load(Grid + group, mask=group < K // GROUP, other=0), SCALE_TYPE)
    return values


@triton.jit
def _decoded(
    W: tl.tensor,
    Scale: tl.tensor,
    ZeroPoints: tl.tensor,
    Table: tl.tensor,
    rows: tl.tensor,
    first_k: tl.tensor,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    ELEMENT: tl.constexpr,
    SCALE_TYPE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Decodes float32 [rows, WIDTH] from column `first_k`, a multiple of WIDTH, but for the global scale.

    Values past K are zero.
    """
    byte = first_k // 2 + tl.arange(0, WIDTH // 2)[None, :]
    packed = tl.load(W + rows[:, None] * (K // 2) + byte, mask=byte < K // 2, other=0).to(tl.int32)
    even = _code_values(packed >> 4, Table, ELEMENT)
    odd = _code_values(packed & 0xF, Table, ELEMENT)
    if ZeroPoints is not None:
        zero_point = _for_each_byte(ZeroPoints, rows, first_k, K, GROUP, WIDTH, "float")
        even -= zero_point
        odd -= zero_point
    elif ELEMENT == "integer":
        even -= 8.0
        odd -= 8.0
    scale = _for_each_byte(Scale, rows, first_k, K, GROUP, WIDTH, SCALE_TYPE)
    return tl.interleave(even * scale, odd * scale)


@for_any_tensor_size
@triton.jit(do_not_specialize=["M", "experts"])
def _gemm(
    X: tl.tensor,
    W: tl.tensor,
    Scale: tl.tensor,
    ZeroPoints: tl.tensor,
    GlobalScale: tl.tensor,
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
    ELEMENT: tl.constexpr,
    SCALE_TYPE: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    STAGES: tl.constexpr,
    EXPERTS: tl.constexpr,
    SPREAD: tl.constexpr,
) -> None:
    """With experts, `Order` has the M output rows sorted by expert, and row m reads row m // SPREAD of x."""
    TILES_N: tl.constexpr = (N + TILE_N - 1) // TILE_N
    row_tile = tl.program_id(0) // TILES_N
    n = tl.program_id(0) % TILES_N * TILE_N + tl.arange(0, TILE_N)
    # Rows past the weight's end read its last row again; their results are never stored.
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
    for step in tl.range(0, (K + TILE_K - 1) // TILE_K, num_stages=STAGES):
        k = step * TILE_K + tl.arange(0, TILE_K)[None, :]
        x = tl.load(X + tokens // SPREAD * K + k, mask=(tokens < M) & (k < K), other=0.0)
        w = _decoded(W, Scale, ZeroPoints, Table, rows, step * TILE_K, K, GROUP, ELEMENT, SCALE_TYPE, TILE_K)
        total = tl.dot(x, tl.trans(w.to(x.dtype)), total, input_precision="ieee")
    if GlobalScale is not None:
        total *= tl.load(GlobalScale + rows)[None, :]
    if Bias is not None:
        total += tl.load(Bias + rows).to(tl.float32)[None, :]
    if RowWeights is not None:
        total *= tl.load(RowWeights + tokens, mask=tokens < M)
    tl.store(Out + tokens * N + n[None, :], total, mask=(tokens < M) & (n[None, :] < N))


def _tile(problem: LinearProblem, device: Device) -> tuple[int, int, int]:
    """Its M, N and K."""
    height = min(max(next_power_of_two(problem.rows), 16), 128)
    if problem.dtype == torch.float32 or device.capability == 75:
        return min(height, 32), 32, 32  # these dots become plain multiply-adds, which spill on larger tiles
    return (16, 16, 256) if height == 16 else (height, 64, 64)


def _launcher(problem: LinearProblem, device: Device, max_experts: int = 1, spread: int = 1) -> Run:
    n = problem.n
    tile_m, tile_n, tile_k = _tile(problem, device)
    constants = _format_constants(problem.format)
    # In a pipelined loop, every table lookup would go through shared memory.
    is_pipelined = constants["ELEMENT"] != "table" and device.capability != 75
    constants |= {
        "N": n,
        "K": problem.k,
        "TILE_M": tile_m,
        "TILE_N": tile_n,
        "TILE_K": tile_k,
        "STAGES": 3 if is_pipelined else 1,
        "EXPERTS": next_power_of_two(max_experts),
        "SPREAD": spread,
    }

    def launch(
        x: Tensor,
        weight: Weight,
        _scale: None,
        bias: Tensor | None,
        order: Tensor | None = None,
        starts: Tensor | None = None,
        row_weights: Tensor | None = None,
    ) -> Tensor:
        m, experts = rows_and_experts(x, weight.values, order)
        out = x.new_empty((m, n))
        _gemm[(most_row_tiles(m, experts, tile_m) * cdiv(n, tile_n),)](
            x.contiguous(),
            *_weight_tensors(weight),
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


def build(problem: LinearProblem, device: Device) -> Run:
    return as_linear(_launcher(problem, device))


def build_grouped(problem: GroupedProblem, device: Device) -> Run:
    spread = problem.top_k if problem.x_per_token else 1
    return as_grouped_linear(_launcher(problem, device, problem.experts, spread))


@for_any_tensor_size
@triton.jit(do_not_specialize=["first_row", "count"])
def _decode_band(
    W: tl.tensor,
    Scale: tl.tensor,
    ZeroPoints: tl.tensor,
    GlobalScale: tl.tensor,
    Table: tl.tensor,
    Band: tl.tensor,
    first_row: int,
    count: int,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    ELEMENT: tl.constexpr,
    SCALE_TYPE: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    # Rows past the band's end repeat its last row, and store the same values again.
    band_rows = tl.minimum(tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT), count - 1).to(tl.int64)
    rows = first_row + band_rows
    first_k = tl.program_id(1) * WIDTH
    k = first_k + tl.arange(0, WIDTH)[None, :]
    values = _decoded(W, Scale, ZeroPoints, Table, rows, first_k, K, GROUP, ELEMENT, SCALE_TYPE, WIDTH)
    if GlobalScale is not None:
        values *= tl.load(GlobalScale + rows)[:, None]
    tl.store(Band + band_rows[:, None] * K + k, values, mask=k < K)


def band_decoder(problem: LinearProblem, device: Device) -> Callable[[Weight, int, Tensor], None]:
    """The result fills a band with the weight's rows from a given one on."""
    constants = _format_constants(problem.format)

    def decode_band(weight: Weight, first_row: int, band: Tensor) -> None:
        _decode_band[cdiv(len(band), _DECODE_ROWS), cdiv(problem.k, _DECODE_COLUMNS)](
            *_weight_tensors(weight),
            band,
            first_row,
            len(band),
            K=problem.k,
            HEIGHT=_DECODE_ROWS,
            WIDTH=_DECODE_COLUMNS,
            **constants,
            **device.triton_options,
        )

    return decode_band
