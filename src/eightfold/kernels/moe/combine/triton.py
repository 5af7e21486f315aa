"""The sum over each token's experts, in Triton."""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from eightfold.dispatch import Device, Run
from eightfold.kernels.common.fp8 import Quantized, cdiv, next_power_of_two
from eightfold.kernels.common.triton import GROUP, RowOutput, for_any_tensor_size, overlapping, pdl_wait
from eightfold.kernels.moe.combine.op import CombineProblem, Gated
from eightfold.kernels.rowwise.triton import store_sum_and_norm

_COMBINE_COLUMNS = 1024


def _shared_arguments(shared: Tensor | Gated | None) -> tuple[Tensor | None, ...]:
    """A kernel's `Shared`, `GateInput` and `GateWeight`."""
    return shared if isinstance(shared, Gated) else (shared, None, None)


@triton.jit
def _load_gate_weight(GateWeight: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(GateWeight + column, mask=column < WIDTH, other=0.0).to(tl.float32)


@triton.jit
def _gate(
    GateInput: tl.tensor, weight: tl.tensor, token: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """`column` covers the whole row."""
    x = tl.load(GateInput + token * WIDTH + column, mask=column < WIDTH, other=0.0)
    return tl.sigmoid(tl.sum(x.to(tl.float32) * weight))


@triton.jit
def sum_of_experts(
    Pairs: tl.tensor, token: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr, TOP_K: tl.constexpr
) -> tl.tensor:
    Pairs += token * TOP_K * WIDTH + column
    total = tl.zeros(column.shape, tl.float32)
    for choice in tl.static_range(TOP_K):
        total += tl.load(Pairs + choice * WIDTH, mask=column < WIDTH, other=0.0).to(tl.float32)
    return total


@for_any_tensor_size
@triton.jit
def _combine(
    Pairs: tl.tensor,
    Shared: tl.tensor,
    GateInput: tl.tensor,
    GateWeight: tl.tensor,
    Out: tl.tensor,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """With a gate, COLUMNS covers the whole row."""
    pdl_wait(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = sum_of_experts(Pairs, token, column, WIDTH, TOP_K)
    if Shared is not None:
        shared = tl.load(Shared + token * WIDTH + column, mask=column < WIDTH, other=0.0).to(tl.float32)
        if GateWeight is not None:
            shared *= _gate(GateInput, _load_gate_weight(GateWeight, column, WIDTH), token, column, WIDTH)
        total += shared
    tl.store(Out + token * WIDTH + column, total, mask=column < WIDTH)


def build_combine(problem: CombineProblem, device: Device) -> Run:
    width = problem.width
    columns = next_power_of_two(width) if problem.gated else _COMBINE_COLUMNS
    options = {"num_warps": 8 if problem.gated else 4, **overlapping(device)}

    def run(pairs: Tensor, shared: Tensor | Gated | None) -> Tensor:
        out = pairs.new_empty((len(pairs), width))
        _combine[len(pairs), cdiv(width, columns)](
            pairs, *_shared_arguments(shared), out, width, problem.top_k, columns, **options
        )
        return out

    return run


@for_any_tensor_size
@triton.jit
def _combine_norm(
    Pairs: tl.tensor,
    Shared: tl.tensor,
    GateInput: tl.tensor,
    GateWeight: tl.tensor,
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
    if GateWeight is not None:
        gate_weight = _load_gate_weight(GateWeight, column, WIDTH)
    pdl_wait(OVERLAP)
    residual = tl.load(Residual + row * WIDTH + column, mask=column < WIDTH, other=0.0)
    total = sum_of_experts(Pairs, row, column, WIDTH, TOP_K)
    if Shared is not None:
        shared = tl.load(Shared + row * WIDTH + column, mask=column < WIDTH, other=0.0).to(tl.float32)
        if GateWeight is not None:
            shared *= _gate(GateInput, gate_weight, row, column, WIDTH)
        total += shared
    x = total.to(Pairs.dtype.element_ty)
    store_sum_and_norm(Sum, Out, Scale, row, column, x, residual, weight, eps, WIDTH)


def summing_groups_and_warps(width: int) -> tuple[int, int]:
    """For a program that holds a whole row. Each thread loads 16 bytes of each expert's row."""
    groups = next_power_of_two(cdiv(width, GROUP.value))
    return groups, min(max(groups // 2, 1), 16)


def build_combine_norm(problem: CombineProblem, device: Device, quantized: bool = False) -> Run:
    groups, warps = summing_groups_and_warps(problem.width)

    def run(
        pairs: Tensor, shared: Tensor | Gated | None, residual: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor | Quantized, Tensor]:
        new_residual = torch.empty_like(residual)
        out = RowOutput.like(residual, problem.width, quantized, device)
        _combine_norm[(len(pairs),)](
            pairs,
            *_shared_arguments(shared),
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
