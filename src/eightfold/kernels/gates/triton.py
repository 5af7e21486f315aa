"""The output gates in Triton."""

from functools import partial

import triton
import triton.language as tl
from torch import Tensor

from eightfold.dispatch import Device, Run
from eightfold.kernels.common.fp8 import Quantized, cdiv, next_power_of_two
from eightfold.kernels.common.triton import (
    GROUP,
    RowOutput,
    for_any_tensor_size,
    overlapping,
    pdl_wait,
    store_row,
)
from eightfold.kernels.gates.op import GatedNormProblem, GateProblem

_COLUMNS_PER_PROGRAM = 1024
_NORMED_COLUMNS_PER_PROGRAM = 2048


@for_any_tensor_size
@triton.jit
def _sigmoid_mul(
    X: tl.tensor,
    Gates: tl.tensor,
    Out: tl.tensor,
    Scale: tl.tensor,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    pdl_wait(OVERLAP)
    row = tl.program_id(0).to(tl.int64)
    group = tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)
    column = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    place = row * WIDTH + column
    x = tl.load(X + place, mask=column < WIDTH, other=0.0).to(tl.float32)
    gates = tl.load(Gates + place, mask=column < WIDTH, other=0.0).to(tl.float32)
    store_row(Out, Scale, row, group, (x * tl.sigmoid(gates)).to(X.dtype.element_ty), WIDTH)


def build_sigmoid_mul(problem: GateProblem, device: Device, quantized: bool = False) -> Run:
    groups = _COLUMNS_PER_PROGRAM // GROUP.value
    programs = cdiv(problem.width, _COLUMNS_PER_PROGRAM)

    def run(x: Tensor, gates: Tensor) -> Tensor | Quantized:
        out = RowOutput.like(x, problem.width, quantized, device)
        _sigmoid_mul[len(x), programs](
            x, gates, out.values, out.scale, problem.width, groups, **overlapping(device)
        )
        return out.result

    return run


build_sigmoid_mul_quantizing = partial(build_sigmoid_mul, quantized=True)


@for_any_tensor_size
@triton.jit
def _gated_norm(
    X: tl.tensor,
    Projected: tl.tensor,
    Weight: tl.tensor,
    Out: tl.tensor,
    Scale: tl.tensor,
    eps: float,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PROJECTED_WIDTH: tl.constexpr,
    HEADS_AT_ONCE: tl.constexpr,
    DIMS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    pdl_wait(OVERLAP)
    WIDTH: tl.constexpr = HEADS * SIZE
    row = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * HEADS_AT_ONCE + tl.arange(0, HEADS_AT_ONCE)
    head = heads[:, None]
    dim = tl.arange(0, DIMS)[None, :]
    column = head * SIZE + dim
    live = (head < HEADS) & (dim < SIZE)
    x = tl.load(X + row * WIDTH + column, mask=live, other=0.0).to(tl.float32)
    Gates = Projected + (row + 1) * PROJECTED_WIDTH - WIDTH
    gates = tl.load(Gates + column, mask=live, other=0.0).to(tl.float32)
    weight = tl.load(Weight + dim, mask=dim < SIZE, other=0.0)
    normed = x * tl.rsqrt(tl.sum(x * x, axis=1) / SIZE + eps)[:, None] * weight
    gated = (normed * (gates * tl.sigmoid(gates))).to(X.dtype.element_ty)
    if Scale is None:
        tl.store(Out + row * WIDTH + column, gated, mask=live)
    else:  # each head is one group
        store_row(Out, Scale, row, heads, gated, WIDTH)


def build_gated_norm(problem: GatedNormProblem, device: Device, quantized: bool = False) -> Run:
    dims = next_power_of_two(problem.head_size)
    heads_at_once = cdiv(_NORMED_COLUMNS_PER_PROGRAM, dims)
    # With 4 warps, Triton would move the whole tile through shared memory to match the weight's layout.
    options = {"num_warps": 8, **overlapping(device)}
    sizes = problem.heads, problem.head_size, problem.projected_width, heads_at_once, dims

    def run(x: Tensor, projected: Tensor, weight: Tensor, eps: float) -> Tensor | Quantized:
        out = RowOutput.like(x, x.shape[1], quantized, device)
        grid = len(x), cdiv(problem.heads, heads_at_once)
        _gated_norm[grid](x, projected, weight, out.values, out.scale, eps, *sizes, **options)
        return out.result

    return run


build_gated_norm_quantizing = partial(build_gated_norm, quantized=True)
