"""The sum over each token's experts, in Triton."""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from eightfold.dispatch import Device, Run
from eightfold.kernels.common.fp8 import Quantized, cdiv, next_power_of_two
from eightfold.kernels.common.triton import GROUP, RowOutput, for_any_tensor_size, overlapping, pdl_wait
from eightfold.kernels.moe.combine.op import CombineProblem
from eightfold.kernels.rowwise.triton import store_sum_and_norm

_COMBINE_COLUMNS = 1024


@triton.jit
def _sum_of_experts(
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
    pdl_wait(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = _sum_of_experts(Pairs, Shared, token, column, WIDTH, TOP_K)
    tl.store(Out + token * WIDTH + column, total, mask=column < WIDTH)


def build_combine(problem: CombineProblem, device: Device) -> Run:
    def run(pairs: Tensor, shared: Tensor | None) -> Tensor:
        out = pairs.new_empty((len(pairs), problem.width))
        _combine[len(pairs), cdiv(problem.width, _COMBINE_COLUMNS)](
            pairs, shared, out, problem.width, problem.top_k, _COMBINE_COLUMNS, **overlapping(device)
        )
        return out

    return run


@for_any_tensor_size
@triton.jit
def _combine_norm(
    Pairs: tl.tensor,
    Shared: tl.tensor,
    Residual: tl.tensor,
    Weight: tl.tensor,
    Sum: tl.tensor,
    Out: tl.tensor,
    Scale: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    GROUPS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, GROUPS)[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    weight = tl.load(Weight + column, mask=column < WIDTH, other=0.0)
    pdl_wait(OVERLAP)
    residual = tl.load(Residual + row * WIDTH + column, mask=column < WIDTH, other=0.0)
    x = _sum_of_experts(Pairs, Shared, row, column, WIDTH, TOP_K)
    store_sum_and_norm(Sum, Out, Scale, row, column, x, residual, weight, eps, WIDTH)


def build_combine_norm(problem: CombineProblem, device: Device, quantized: bool = False) -> Run:
    groups = next_power_of_two(cdiv(problem.width, GROUP.value))
    warps = min(max(groups // 2, 1), 16)  # each thread loads 16 bytes of each expert's row

    def run(
        pairs: Tensor, shared: Tensor | None, residual: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor | Quantized, Tensor]:
        new_residual = torch.empty_like(residual)
        out = RowOutput.like(residual, problem.width, quantized, device)
        _combine_norm[(len(pairs),)](
            pairs,
            shared,
            residual,
            weight,
            new_residual,
            out.values,
            out.scale,
            eps,
            WIDTH=problem.width,
            TOP_K=problem.top_k,
            GROUPS=groups,
            num_warps=warps,
            **overlapping(device),
        )
        return out.result, new_residual

    return run


build_combine_norm_quantizing = partial(build_combine_norm, quantized=True)
