"""The two halves of the QK-norm across heads, in Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from eightfold.dispatch import Device, Run
from eightfold.kernels.attention.qk_norm.op import QKNormProblem
from eightfold.kernels.common.fp8 import cdiv, next_power_of_two
from eightfold.kernels.common.triton import for_any_tensor_size, overlapping, pdl_wait

_COLUMNS_PER_PROGRAM = 2048


@for_any_tensor_size
@triton.jit
def _mean_squares(
    QKV: tl.tensor,
    Out: tl.tensor,
    Q_WIDTH: tl.constexpr,
    KV_WIDTH: tl.constexpr,
    Q_TILE: tl.constexpr,
    KV_TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    pdl_wait(OVERLAP)
    row = tl.program_id(0).to(tl.int64)
    QKV += row * (Q_WIDTH + 2 * KV_WIDTH)
    tl.store(Out + 2 * row, _mean_square(QKV, Q_WIDTH, Q_TILE))
    tl.store(Out + 2 * row + 1, _mean_square(QKV + Q_WIDTH, KV_WIDTH, KV_TILE))


@triton.jit
def _mean_square(X: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    column = tl.arange(0, TILE)
    x = tl.load(X + column, mask=column < WIDTH, other=0.0).to(tl.float32)
    return tl.sum(x * x, axis=0) / WIDTH


def build_mean_squares(problem: QKNormProblem, device: Device) -> Run:
    widths = problem.q_width, problem.kv_width
    tiles = [next_power_of_two(width) for width in widths]

    def run(qkv: Tensor, kv_width: int) -> Tensor:
        out = qkv.new_empty((len(qkv), 2), dtype=torch.float32)
        _mean_squares[(len(qkv),)](qkv, out, *widths, *tiles, num_warps=8, **overlapping(device))
        return out

    return run


@for_any_tensor_size
@triton.jit(do_not_specialize=["ranks"])
def _norm(
    QKV: tl.tensor,
    MeanSquares: tl.tensor,
    Weight: tl.tensor,
    Out: tl.tensor,
    ranks: int,
    eps: float,
    Q_WIDTH: tl.constexpr,
    KV_WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = Q_WIDTH + 2 * KV_WIDTH
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    is_normed = column < Q_WIDTH + KV_WIDTH
    weight = tl.load(Weight + column, mask=is_normed, other=0.0).to(tl.float32)

    pdl_wait(OVERLAP)
    x = tl.load(QKV + row * WIDTH + column, mask=column < WIDTH, other=0.0).to(tl.float32)
    q_inverse_rms = tl.rsqrt(tl.load(MeanSquares + 2 * row) / ranks + eps)
    k_inverse_rms = tl.rsqrt(tl.load(MeanSquares + 2 * row + 1) / ranks + eps)
    normed = x * tl.where(column < Q_WIDTH, q_inverse_rms, k_inverse_rms) * weight
    tl.store(Out + row * WIDTH + column, tl.where(is_normed, normed, x), mask=column < WIDTH)


def build_norm(problem: QKNormProblem, device: Device) -> Run:
    widths = problem.q_width, problem.kv_width
    programs = cdiv(problem.width, _COLUMNS_PER_PROGRAM)

    def run(qkv: Tensor, mean_squares: Tensor, ranks: int, weight: Tensor, eps: float) -> Tensor:
        out = torch.empty_like(qkv)
        _norm[len(qkv), programs](
            qkv, mean_squares, weight, out, ranks, eps, *widths, _COLUMNS_PER_PROGRAM, **overlapping(device)
        )
        return out

    return run
