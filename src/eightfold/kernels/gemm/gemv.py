"""A GEMM for up to four tokens and a 16-bit weight of middling size, such as gpt-oss's projections.

Such a weight is read in a few microseconds, so the vendor's GEMM loses a third of its time to its start.
Here a program loads a few whole rows into its registers while the kernel before it still runs.
"""

import triton
import triton.language as tl
from torch import Tensor

from eightfold.dispatch import Device, Run
from eightfold.kernels.common.fp8 import cdiv, next_power_of_two
from eightfold.kernels.common.triton import for_any_tensor_size, overlapping, pdl_wait
from eightfold.kernels.gemm.op import LinearProblem, as_linear

_ROWS_PER_PROGRAM = 4


@for_any_tensor_size
@triton.jit(do_not_specialize=["M"])
def _gemv(
    X: tl.tensor,
    W: tl.tensor,
    Bias: tl.tensor,
    Out: tl.tensor,
    M: int,
    x_stride: int,
    w_stride: int,
    N: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    n = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    k = tl.arange(0, COLUMNS)[None, :]
    Rows = W + n.to(tl.int64)[:, None] * w_stride
    # The weight and the bias are constants.
    weight = tl.load(Rows + k, mask=(n < N)[:, None] & (k < K), other=0.0, eviction_policy="evict_first")
    bias = 0.0 if Bias is None else tl.load(Bias + n, mask=n < N).to(tl.float32)
    pdl_wait(OVERLAP)
    for m in range(M):
        x = tl.load(X + m * x_stride + k, mask=k < K, other=0.0)
        total = tl.sum(x.to(tl.float32) * weight.to(tl.float32), axis=1)
        tl.store(Out + m * N + n, total + bias, mask=n < N)


def build(problem: LinearProblem, device: Device) -> Run:
    n = problem.n
    sizes = n, problem.k, _ROWS_PER_PROGRAM, next_power_of_two(problem.k)

    def launch(x: Tensor, weight: Tensor, _scale: None, bias: Tensor | None) -> Tensor:
        m = len(x)
        out = x.new_empty((m, n))
        _gemv[(cdiv(n, _ROWS_PER_PROGRAM),)](
            x, weight, bias, out, m, x.stride(0), weight.stride(0), *sizes, num_warps=4, **overlapping(device)
        )
        return out

    return as_linear(launch)
