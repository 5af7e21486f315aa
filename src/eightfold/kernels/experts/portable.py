"""The grouped GEMM, which is the Triton GEMM with experts, and the sum over a token's experts."""

from functools import partial

import triton
import triton.language as tl
from torch import Tensor

from eightfold.dispatch import Device, Run
from eightfold.kernels.experts import CombineProblem, GroupedProblem, as_grouped_linear
from eightfold.kernels.fp8 import cdiv
from eightfold.kernels.linear.portable import Gemm
from eightfold.kernels.linear.tiles import Tiling
from eightfold.kernels.triton_binaries import for_any_tensor_size
from eightfold.kernels.triton_common import overlapping, take_turn

_COLUMNS = 1024


def build(
    problem: GroupedProblem, device: Device, fp8_dot: bool = False, tiling: Tiling | None = None
) -> Run:
    gemm = Gemm(
        problem, device, fp8_dot, problem.experts, problem.top_k if problem.x_per_token else 1, tiling
    )
    return as_grouped_linear(gemm.launch)


build_w8a8 = partial(build, fp8_dot=True)


@triton.jit
def sum_of_experts(
    Pairs: tl.tensor,
    Shared: tl.tensor,
    token: tl.tensor,
    column: tl.tensor,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
) -> tl.tensor:
    Pairs += token * TOP_K * WIDTH + column
    total = tl.zeros(column.shape, tl.float32)
    for choice in tl.static_range(TOP_K):
        total += tl.load(Pairs + choice * WIDTH, mask=column < WIDTH, other=0.0).to(tl.float32)
    if Shared is not None:
        total += tl.load(Shared + token * WIDTH + column, mask=column < WIDTH, other=0.0).to(tl.float32)
    return total.to(Pairs.dtype.element_ty)


@for_any_tensor_size
@triton.jit
def _combine(
    Pairs: tl.tensor,
    Shared: tl.tensor,
    Out: tl.tensor,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    take_turn(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = sum_of_experts(Pairs, Shared, token, column, WIDTH, TOP_K)
    tl.store(Out + token * WIDTH + column, total, mask=column < WIDTH)


def build_combine(problem: CombineProblem, device: Device) -> Run:
    def run(pairs: Tensor, shared: Tensor | None) -> Tensor:
        out = pairs.new_empty((len(pairs), problem.width))
        _combine[len(pairs), cdiv(problem.width, _COLUMNS)](
            pairs, shared, out, problem.width, problem.top_k, _COLUMNS, **overlapping(device)
        )
        return out

    return run
