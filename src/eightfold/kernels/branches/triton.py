"""The branches' norms in Triton. A program takes one row, and loads the weights before it waits for it."""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from eightfold.dispatch import Device, Run
from eightfold.kernels.branches.op import BranchProblem, CombineJoinProblem
from eightfold.kernels.common.fp8 import Quantized
from eightfold.kernels.common.triton import (
    GROUP,
    RowOutput,
    for_any_tensor_size,
    overlapping,
    pdl_wait,
    store_row,
)
from eightfold.kernels.moe.combine.triton import sum_of_experts, summing_groups_and_warps
from eightfold.kernels.rowwise.triton import groups_and_warps, rms_normed, store_sum_and_norm


@triton.jit
def _load(Row: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(Row + column, mask=column < WIDTH, other=0.0)


@for_any_tensor_size
@triton.jit
def _norm_twice(
    X: tl.tensor,
    Weight: tl.tensor,
    OtherWeight: tl.tensor,
    Out: tl.tensor,
    Scale: tl.tensor,
    OtherOut: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    group = tl.arange(0, GROUPS)
    column = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    weight = _load(Weight, column, WIDTH).to(tl.float32)
    other_weight = _load(OtherWeight, column, WIDTH).to(tl.float32)
    pdl_wait(OVERLAP)
    x = _load(X + row * WIDTH, column, WIDTH).to(tl.float32)
    x *= tl.rsqrt(tl.sum(tl.sum(x * x, axis=1), axis=0) / WIDTH + eps)
    store_row(OtherOut, None, row, group, (x * other_weight).to(X.dtype.element_ty), WIDTH)
    store_row(Out, Scale, row, group, (x * weight).to(X.dtype.element_ty), WIDTH)


def build_norm_twice(problem: BranchProblem, device: Device, quantized: bool = False) -> Run:
    groups, warps = groups_and_warps(problem.width)

    def run(x: Tensor, weight: Tensor, other_weight: Tensor, eps: float) -> tuple[Tensor | Quantized, Tensor]:
        out = RowOutput.like(x, problem.width, quantized, device)
        other_out = torch.empty_like(x)
        tensors = x, weight, other_weight, out.values, out.scale, other_out
        _norm_twice[(len(x),)](*tensors, eps, problem.width, groups, num_warps=warps, **overlapping(device))
        return out.result, other_out

    return run


build_norm_twice_quantizing = partial(build_norm_twice, quantized=True)


@for_any_tensor_size
@triton.jit
def _join(
    X: tl.tensor,
    Weight: tl.tensor,
    Other: tl.tensor,
    OtherWeight: tl.tensor,
    Out: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, GROUPS)[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    weight = _load(Weight, column, WIDTH)
    other_weight = _load(OtherWeight, column, WIDTH)
    pdl_wait(OVERLAP)
    x = _load(X + row * WIDTH, column, WIDTH)
    other = _load(Other + row * WIDTH, column, WIDTH)
    joined = rms_normed(x, weight, eps, WIDTH) + rms_normed(other, other_weight, eps, WIDTH)
    tl.store(Out + row * WIDTH + column, joined, mask=column < WIDTH)


def build_join(problem: BranchProblem, device: Device) -> Run:
    groups, warps = groups_and_warps(problem.width)

    def run(x: Tensor, weight: Tensor, other: Tensor, other_weight: Tensor, eps: float) -> Tensor:
        out = torch.empty_like(x)
        tensors = x, weight, other, other_weight, out
        _join[(len(x),)](*tensors, eps, problem.width, groups, num_warps=warps, **overlapping(device))
        return out

    return run


@for_any_tensor_size
@triton.jit
def _combine_join_norm(
    Pairs: tl.tensor,
    ExpertsWeight: tl.tensor,
    Other: tl.tensor,
    OtherWeight: tl.tensor,
    Residual: tl.tensor,
    Weight: tl.tensor,
    OutputWeight: tl.tensor,
    SumScale: tl.tensor,
    Sum: tl.tensor,
    Out: tl.tensor,
    Scale: tl.tensor,
    join_eps: float,
    eps: float,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    GROUPS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, GROUPS)[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    experts_weight = _load(ExpertsWeight, column, WIDTH)
    other_weight = _load(OtherWeight, column, WIDTH)
    output_weight = _load(OutputWeight, column, WIDTH)
    weight = _load(Weight, column, WIDTH)
    sum_scale = 1.0 if SumScale is None else tl.load(SumScale).to(tl.float32)
    pdl_wait(OVERLAP)
    other = _load(Other + row * WIDTH, column, WIDTH)
    residual = _load(Residual + row * WIDTH, column, WIDTH)
    experts = sum_of_experts(Pairs, row, column, WIDTH, TOP_K)

    joined = rms_normed(other, other_weight, join_eps, WIDTH)
    joined += rms_normed(experts, experts_weight, join_eps, WIDTH)
    total = rms_normed(joined, output_weight, eps, WIDTH) + residual.to(tl.float32)
    total = (total * sum_scale).to(residual.dtype)
    store_sum_and_norm(Sum, Out, Scale, row, column, total, tl.zeros_like(total), weight, eps, WIDTH)


def build_combine_join_norm(problem: CombineJoinProblem, device: Device, quantized: bool = False) -> Run:
    groups, warps = summing_groups_and_warps(problem.width)

    def run(
        pairs: Tensor,
        experts_weight: Tensor,
        other: Tensor,
        other_weight: Tensor,
        join_eps: float,
        residual: Tensor,
        weight: Tensor,
        eps: float,
        output_weight: Tensor,
        scale: Tensor | None,
    ) -> tuple[Tensor | Quantized, Tensor]:
        new_residual = torch.empty_like(residual)
        out = RowOutput.like(residual, problem.width, quantized, device)
        _combine_join_norm[(len(pairs),)](
            pairs,
            experts_weight,
            other,
            other_weight,
            residual,
            weight,
            output_weight,
            scale,
            new_residual,
            out.values,
            out.scale,
            join_eps,
            eps,
            WIDTH=problem.width,
            TOP_K=problem.top_k,
            GROUPS=groups,
            num_warps=warps,
            **overlapping(device),
        )
        return out.result, new_residual

    return run


build_combine_join_norm_quantizing = partial(build_combine_join_norm, quantized=True)
