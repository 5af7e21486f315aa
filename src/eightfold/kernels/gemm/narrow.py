"""A GEMM for few tokens and a 16-bit weight of few rows, such as the one that makes DeltaNet's b and a.

Such a GEMM is all latency. Unlike the vendor's, this launch overlaps its neighbours, so the next streaming
GEMM still fills its ring early. A program multiplies one whole row of the weight with a few tokens.
"""

import triton
import triton.language as tl
from torch import Tensor

from eightfold.dispatch import Device, Run
from eightfold.kernels.common.fp8 import cdiv, next_power_of_two
from eightfold.kernels.common.triton import for_any_tensor_size, overlapping, pdl_wait
from eightfold.kernels.gemm.op import LinearProblem, as_linear

_TOKENS_PER_PROGRAM = 4


@for_any_tensor_size
@triton.jit(do_not_specialize=["M"])
def _narrow_gemm(
    X: tl.tensor,
    W: tl.tensor,
    Out: tl.tensor,
    M: int,
    x_stride: int,
    w_stride: int,
    N: tl.constexpr,
    K: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    n = tl.program_id(0)
    m = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    k = tl.arange(0, COLUMNS)[None, :]
    weight = tl.load(W + n.to(tl.int64) * w_stride + k, mask=k < K, other=0.0)  # it is a constant
    pdl_wait(OVERLAP)
    x = tl.load(X + m.to(tl.int64)[:, None] * x_stride + k, mask=(m < M)[:, None] & (k < K), other=0.0)
    tl.store(Out + m * N + n, tl.sum(x.to(tl.float32) * weight.to(tl.float32), axis=1), mask=m < M)


def build(problem: LinearProblem, device: Device) -> Run:
    n = problem.n
    sizes = n, problem.k, _TOKENS_PER_PROGRAM, next_power_of_two(problem.k)

    def launch(x: Tensor, weight: Tensor, _scale: None, _bias: None) -> Tensor:
        m = len(x)
        out = x.new_empty((m, n))
        _narrow_gemm[n, cdiv(m, _TOKENS_PER_PROGRAM)](
            x, weight, out, m, x.stride(0), weight.stride(0), *sizes, num_warps=8, **overlapping(device)
        )
        return out

    return as_linear(launch)
