"""For many tokens on a GPU with no FP8 matrix instruction: decode the weight, and call the vendor's GEMM.

The weight is decoded one band of rows at a time, into scratch memory, so it still takes one byte per element.
Decoding moves three bytes per element, which is small beside a GEMM with enough tokens.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from eightfold.dispatch import Device, Run
from eightfold.kernels.common.fp8 import ScaleBlock, cdiv
from eightfold.kernels.common.triton import decode, for_any_tensor_size
from eightfold.kernels.gemm.op import LinearProblem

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


def build(problem: LinearProblem, device: Device) -> Run:
    n = problem.n
    k = problem.k
    bands = cdiv(n * k * problem.dtype.itemsize, _BAND_BYTES)
    rows = min(cdiv(cdiv(n, bands), 128) * 128, n)

    def run(
        x: Tensor,
        weight: Tensor,
        scale: Tensor,
        block: ScaleBlock,
        bias: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        out = x.new_empty((len(x), n))
        scratch = x.new_empty((rows, k))
        for first in range(0, n, rows):
            band = scratch[: n - first]
            columns = slice(first, first + rows)
            _decode_band[len(band), cdiv(k, _COLUMNS)](
                weight.view(torch.uint8),
                scale,
                band,
                first,
                weight.stride(0),
                K=k,
                BLOCK_N=min(block[0], n),
                BLOCK_K=min(block[1], k),
                COLUMNS=_COLUMNS,
                **device.triton_options,
            )
            if bias is None:
                torch.mm(x, band.T, out=out[:, columns])
            else:
                torch.addmm(bias[columns], x, band.T, out=out[:, columns])
        return out

    return run
