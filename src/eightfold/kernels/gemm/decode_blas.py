"""For many tokens where no matrix instruction takes the weight: decode it, and call the vendor's GEMM.

The weight is decoded one band of rows at a time, into scratch memory, so it keeps its size. Decoding moves
three bytes per element at most, which is small beside a GEMM with enough tokens.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from eightfold.dispatch import Device, Run
from eightfold.kernels.common.fp8 import ScaleBlock, cdiv
from eightfold.kernels.common.triton import decode, for_any_tensor_size
from eightfold.kernels.gemm.four_bit import triton as four_bit
from eightfold.kernels.gemm.op import LinearProblem
from eightfold.kernels.gemm.weight import Weight

_BAND_BYTES = 64 * 2**20
_COLUMNS = 1024


@for_any_tensor_size
@triton.jit(do_not_specialize=["first_row"])
def _decode_band(
    W: tl.tensor,
    Scale: tl.tensor,
    Band: tl.tensor,
    first_row: int,
    w_stride: int,
    K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    band_row = tl.program_id(0).to(tl.int64)
    row = first_row + band_row
    k = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    codes = tl.load(W + row * w_stride + k, mask=k < K, other=0)
    scale = tl.load(Scale + row // BLOCK_N * ((K + BLOCK_K - 1) // BLOCK_K) + k // BLOCK_K, mask=k < K)
    tl.store(Band + band_row * K + k, decode(codes, tl.float32, False) * scale, mask=k < K)


def _fp8_band_decoder(problem: LinearProblem, device: Device) -> Callable[[Weight, int, Tensor], None]:
    assert problem.block is not None
    block_n, block_k = problem.block

    def decode_band(weight: Weight, first_row: int, band: Tensor) -> None:
        _decode_band[len(band), cdiv(problem.k, _COLUMNS)](
            weight.values.view(torch.uint8),
            weight.scale,
            band,
            first_row,
            weight.values.stride(0),
            K=problem.k,
            BLOCK_N=min(block_n, problem.n),
            BLOCK_K=min(block_k, problem.k),
            COLUMNS=_COLUMNS,
            **device.triton_options,
        )

    return decode_band


def build(problem: LinearProblem, device: Device) -> Run:
    n = problem.n
    k = problem.k
    bands = cdiv(n * k * problem.dtype.itemsize, _BAND_BYTES)
    rows = min(cdiv(cdiv(n, bands), 128) * 128, n)
    decode_band = (four_bit.band_decoder if problem.table else _fp8_band_decoder)(problem, device)

    def run(
        x: Tensor,
        weight: Tensor | Weight,
        scale: Tensor | None,
        block: ScaleBlock | None,
        bias: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        weight = Weight.from_arguments(weight, scale, block)
        out = x.new_empty((len(x), n))
        scratch = x.new_empty((rows, k))
        for first in range(0, n, rows):
            band = scratch[: n - first]
            columns = slice(first, first + rows)
            decode_band(weight, first, band)
            if bias is None:
                torch.mm(x, band.T, out=out[:, columns])
            else:
                torch.addmm(bias[columns], x, band.T, out=out[:, columns])
        return out

    return run
