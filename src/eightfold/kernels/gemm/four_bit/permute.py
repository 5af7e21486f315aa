"""Reorders x for a 4-bit GEMM, in Triton: its columns by group, or its rows by expert."""

import triton
import triton.language as tl
from torch import Tensor

from eightfold.dispatch import Device, Run
from eightfold.kernels.common.fp8 import cdiv
from eightfold.kernels.common.triton import for_any_tensor_size, overlapping, pdl_wait
from eightfold.kernels.gemm.four_bit.gather import GatherProblem

_GATHER_COLUMNS = 1024
_TAKEN_COLUMNS = 4096


@for_any_tensor_size
@triton.jit
def _gather(
    X: tl.tensor,
    Columns: tl.tensor,
    Experts: tl.tensor,
    Out: tl.tensor,
    WIDTH: tl.constexpr,
    K: tl.constexpr,
    SPREAD: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    pdl_wait(OVERLAP)
    row = tl.program_id(0).to(tl.int64)
    k = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    if Experts is not None:
        Columns += tl.load(Experts + row) * K
    column = tl.load(Columns + k, mask=k < K, other=-1)
    values = tl.load(X + row // SPREAD * WIDTH + column, mask=column >= 0, other=0.0)
    tl.store(Out + row * K + k, values, mask=k < K)


def build_gather(problem: GatherProblem, device: Device) -> Run:
    spread = problem.top_k if problem.x_per_token else 1

    def run(x: Tensor, columns: Tensor, experts: Tensor | None) -> Tensor:
        out = x.new_empty((len(x) * spread, problem.k))
        _gather[len(out), cdiv(problem.k, _GATHER_COLUMNS)](
            x.contiguous(),
            columns,
            experts,
            out,
            WIDTH=problem.width,
            K=problem.k,
            SPREAD=spread,
            COLUMNS=_GATHER_COLUMNS,
            **overlapping(device),
        )
        return out

    return run


@for_any_tensor_size
@triton.jit(do_not_specialize=["spread"])
def _take_rows(
    X: tl.tensor,
    Order: tl.tensor,
    Out: tl.tensor,
    spread: int,
    K: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    pdl_wait(OVERLAP)
    row = tl.program_id(0).to(tl.int64)
    source = (tl.load(Order + row) // spread).to(tl.int64)
    k = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    tl.store(Out + row * K + k, tl.load(X + source * K + k, mask=k < K), mask=k < K)


def rows_by_expert(x: Tensor, order: Tensor, device: Device) -> Tensor:
    """The row of `x` for each pair in `order`. `x` has a row for each pair, or one for each token."""
    k = x.shape[1]
    out = x.new_empty((len(order), k))
    _take_rows[len(order), cdiv(k, _TAKEN_COLUMNS)](
        x.contiguous(), order, out, len(order) // len(x), K=k, COLUMNS=_TAKEN_COLUMNS, **overlapping(device)
    )
    return out
