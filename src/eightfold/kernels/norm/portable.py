"""Residual add and RMS norm in Triton: one program per token, the row held in registers."""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from eightfold.dispatch import Device, Run
from eightfold.kernels import fp8
from eightfold.kernels.norm import NormProblem
from eightfold.kernels.triton_binaries import for_any_tensor_size
from eightfold.kernels.triton_common import GROUP, RowOutput, overlapping, store_row, take_turn


@triton.jit
def store_sum_and_norm(
    Sum: tl.tensor,
    Out: tl.tensor,
    Scale: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
) -> None:
    """`column` is [groups, 128], and the values past WIDTH are zero."""
    total = (x.to(tl.float32) + residual.to(tl.float32)).to(x.dtype)
    tl.store(Sum + row * WIDTH + column, total, mask=column < WIDTH)
    total = total.to(tl.float32)
    normed = total * tl.rsqrt(tl.sum(tl.sum(total * total, axis=1), axis=0) / WIDTH + eps)
    normed = (normed * weight.to(tl.float32)).to(x.dtype)
    store_row(Out, Scale, row, tl.arange(0, column.shape[0]), normed, WIDTH)


@for_any_tensor_size
@triton.jit
def _add_norm(
    X: tl.tensor,
    Residual: tl.tensor,
    Weight: tl.tensor,
    Sum: tl.tensor,
    Out: tl.tensor,
    Scale: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, GROUPS)[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    inside = column < WIDTH
    weight = tl.load(Weight + column, mask=inside, other=0.0)
    take_turn(OVERLAP)
    x = tl.load(X + row * WIDTH + column, mask=inside, other=0.0)
    residual = tl.load(Residual + row * WIDTH + column, mask=inside, other=0.0)
    store_sum_and_norm(Sum, Out, Scale, row, column, x, residual, weight, eps, WIDTH)


def build(problem: NormProblem, device: Device, quantized: bool = False) -> Run:
    groups = fp8.next_power_of_two(fp8.cdiv(problem.width, fp8.GROUP))
    warps = min(max(groups // 4, 1), 16)

    def run(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor | fp8.Quantized, Tensor]:
        total = torch.empty_like(x)
        out = RowOutput.like(x, problem.width, quantized, device)
        _add_norm[(len(x),)](
            x,
            residual,
            weight,
            total,
            out.values,
            out.scale,
            eps,
            problem.width,
            groups,
            num_warps=warps,
            **overlapping(device),
        )
        return out.result, total

    return run


build_quantizing = partial(build, quantized=True)
