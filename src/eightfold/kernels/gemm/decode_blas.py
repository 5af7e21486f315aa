"""For many tokens and no FP8 dot: decode a band of the weight at a time, and hand it to the vendor's GEMM.

Decoding costs three bytes of traffic for each weight, which a long enough GEMM hides. The band is scratch:
the weight itself stays one byte each.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from eightfold.dispatch import Device, Run
from eightfold.kernels.common.fp8 import Block, cdiv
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
    row, k = first_row + band_row, tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    codes = tl.load(W + row * w_stride + k, mask=k < K, other=0)
    scale = tl.load(Scale + row // BLOCK_N * ((K + BLOCK_K - 1) // BLOCK_K) + k // BLOCK_K, mask=k < K)
    tl.store(Band + band_row * K + k, decode(codes, tl.float32, False) * scale, mask=k < K)


def build(problem: LinearProblem, device: Device) -> Run:
    n, k = problem.n, problem.k
    bands = cdiv(n * k * problem.dtype.itemsize, _BAND_BYTES)
    rows = min(cdiv(cdiv(n, bands), 128) * 128, n)

    def run(
        x: Tensor,
        weight: Tensor,
        scale: Tensor,
        block: Block,
        bias: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        out, scratch = x.new_empty((len(x), n)), x.new_empty((rows, k))
        shape = k, min(block[0], n), min(block[1], k), _COLUMNS
        for first in range(0, n, rows):
            band, columns = scratch[: n - first], slice(first, first + rows)
            _decode_band[len(band), cdiv(k, _COLUMNS)](
                weight.view(torch.uint8),
                scale,
                band,
                first,
                weight.stride(0),
                *shape,
                **device.triton_options,
            )
            if bias is None:
                torch.mm(x, band.T, out=out[:, columns])
            else:
                torch.addmm(bias[columns], x, band.T, out=out[:, columns])
        return out

    return run
