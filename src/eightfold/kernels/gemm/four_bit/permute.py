"""Reorders x for a 4-bit GEMM, in Triton: its columns by group, or as Hopper's kernel reads it."""

import triton
import triton.language as tl
from torch import Tensor

from eightfold.dispatch import Device, Run
from eightfold.kernels.common.fp8 import cdiv, next_power_of_two
from eightfold.kernels.common.triton import for_any_tensor_size, overlapping, pdl_wait
from eightfold.kernels.gemm.four_bit.gather import GatherProblem
from eightfold.kernels.gemm.sm90.common import with_aligned_rows

_GATHER_COLUMNS = 1024
_ARRANGED_COLUMNS = 4096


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
def _arrange(
    X: tl.tensor,
    Order: tl.tensor,
    Out: tl.tensor,
    spread: int,
    K: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    STEP: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    pdl_wait(OVERLAP)
    row = tl.program_id(0).to(tl.int64)
    source = row if Order is None else (tl.load(Order + row) // spread).to(tl.int64)
    k = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    values = tl.load(X + source * K + k, mask=k < K, other=0.0)
    by_quarter = tl.reshape(values, (COLUMNS // STEP, 4, STEP // 8, 2))
    interleaved = tl.reshape(tl.permute(by_quarter, (0, 2, 1, 3)), (COLUMNS,))
    tl.store(Out + row * OUT_WIDTH + k, interleaved, mask=k < OUT_WIDTH)


def arrange_for_wgmma(x: Tensor, order: Tensor | None, step: int, device: Device) -> Tensor:
    """`x` as `sm90_w4a16.cu` reads it, with its width padded to whole steps of K.

    A step's four quarters are interleaved, two columns at a time. With `order`, there is a row for each pair
    in it, because TMA cannot gather. `x` then has a row for each pair, or one for each token.
    """
    tokens, k = x.shape
    rows = tokens if order is None else len(order)
    width = cdiv(k, step) * step
    out = x.new_empty((rows, width))
    columns = min(next_power_of_two(width), _ARRANGED_COLUMNS)
    _arrange[rows, cdiv(width, columns)](
        with_aligned_rows(x.contiguous()),  # another alignment would compile an untried binary
        order,
        out,
        rows // tokens,
        K=k,
        OUT_WIDTH=width,
        STEP=step,
        COLUMNS=columns,
        **overlapping(device),
    )
    return out
