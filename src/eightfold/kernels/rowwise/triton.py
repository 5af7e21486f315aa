"""The row-wise ops in Triton."""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from eightfold.dispatch import Device, Run
from eightfold.kernels.common.fp8 import Quantized, ScaleBlock, cdiv, next_power_of_two
from eightfold.kernels.common.triton import (
    GROUP,
    RowOutput,
    for_any_tensor_size,
    overlapping,
    pdl_wait,
    store_row,
)
from eightfold.kernels.rowwise.op import (
    GELU_CUBIC,
    GELU_LINEAR,
    SWIGLU_ALPHA,
    SWIGLU_LIMIT,
    Activation,
    EmbedProblem,
    NormProblem,
    PlainNormProblem,
    QuantizeProblem,
    SiluProblem,
    SoftCapProblem,
    TokenIds,
)

_QUANTIZE_GROUPS_PER_PROGRAM = 16  # with fewer, program launches limit a large step, and not memory
_SILU_GROUPS_PER_PROGRAM = 8
_EMBED_COLUMNS = 2048
_SOFT_CAP_COLUMNS = 2048
_GELU_LINEAR = tl.constexpr(GELU_LINEAR)
_GELU_CUBIC = tl.constexpr(GELU_CUBIC)
_SWIGLU_LIMIT = tl.constexpr(SWIGLU_LIMIT)
_SWIGLU_ALPHA = tl.constexpr(SWIGLU_ALPHA)


@for_any_tensor_size
@triton.jit
def _quantize(
    X: tl.tensor,
    Codes: tl.tensor,
    Scale: tl.tensor,
    x_stride: int,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    pdl_wait(OVERLAP)
    row = tl.program_id(0).to(tl.int64)  # tokens go on grid axis 0, the only one that may exceed 65,535
    group = tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)
    column = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    values = tl.load(X + row * x_stride + column, mask=column < WIDTH, other=0.0)
    store_row(Codes, Scale, row, group, values, WIDTH)


def build_quantize(problem: QuantizeProblem, device: Device) -> Run:
    width = problem.width
    programs = cdiv(width, _QUANTIZE_GROUPS_PER_PROGRAM * GROUP.value)

    def run(x: Tensor, block: ScaleBlock = (1, GROUP.value)) -> Tensor | Quantized:
        out = RowOutput.like(x, width, quantized=True, device=device)
        _quantize[len(x), programs](
            x, out.values, out.scale, x.stride(0), width, _QUANTIZE_GROUPS_PER_PROGRAM, **overlapping(device)
        )
        return out.result

    return run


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
) -> tl.tensor:
    """Stores x + residual in `Sum`, and its RMSNorm in `Out`, which is quantized unless `Scale` is None.

    `column` is [groups, 128]. Values past WIDTH must be zero. Returns the norm's unquantized result.
    """
    total = (x.to(tl.float32) + residual.to(tl.float32)).to(x.dtype)
    tl.store(Sum + row * WIDTH + column, total, mask=column < WIDTH)
    total = total.to(tl.float32)
    normed = total * tl.rsqrt(tl.sum(tl.sum(total * total, axis=1), axis=0) / WIDTH + eps)
    normed = (normed * weight.to(tl.float32)).to(x.dtype)
    store_row(Out, Scale, row, tl.arange(0, column.shape[0]), normed, WIDTH)
    return normed


@triton.jit
def rms_normed(x: tl.tensor, weight: tl.tensor, eps: float, WIDTH: tl.constexpr) -> tl.tensor:
    """The RMSNorm of one row, [groups, 128], in float32."""
    x = x.to(tl.float32)
    return x * tl.rsqrt(tl.sum(tl.sum(x * x, axis=1), axis=0) / WIDTH + eps) * weight.to(tl.float32)


@for_any_tensor_size
@triton.jit
def _norm(
    X: tl.tensor,
    Weight: tl.tensor,
    Addend: tl.tensor,
    Out: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, GROUPS)[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    inside = column < WIDTH
    weight = tl.load(Weight + column, mask=inside, other=0.0)
    pdl_wait(OVERLAP)
    out = rms_normed(tl.load(X + row * WIDTH + column, mask=inside, other=0.0), weight, eps, WIDTH)
    if Addend is not None:
        out += tl.load(Addend + row * WIDTH + column, mask=inside, other=0.0).to(tl.float32)
    tl.store(Out + row * WIDTH + column, out, mask=inside)


def groups_and_warps(width: int) -> tuple[int, int]:
    """For a program that holds a whole row."""
    groups = next_power_of_two(cdiv(width, GROUP.value))
    return groups, min(max(groups // 4, 1), 16)


def build_plain_norm(problem: PlainNormProblem, device: Device) -> Run:
    groups, warps = groups_and_warps(problem.width)

    def run(x: Tensor, weight: Tensor, eps: float, addend: Tensor | None = None) -> Tensor:
        out = torch.empty_like(x)
        _norm[(len(x),)](
            x, weight, addend, out, eps, problem.width, groups, num_warps=warps, **overlapping(device)
        )
        return out

    return run


@for_any_tensor_size
@triton.jit
def _add_norm(
    X: tl.tensor,
    Residual: tl.tensor,
    Weight: tl.tensor,
    OutputWeight: tl.tensor,
    SumScale: tl.tensor,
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
    if OutputWeight is not None:
        output_weight = tl.load(OutputWeight + column, mask=inside, other=0.0)
    pdl_wait(OVERLAP)
    x = tl.load(X + row * WIDTH + column, mask=inside, other=0.0)
    residual = tl.load(Residual + row * WIDTH + column, mask=inside, other=0.0)
    if OutputWeight is not None:
        total = rms_normed(x, output_weight, eps, WIDTH) + residual.to(tl.float32)
        if SumScale is not None:
            total *= tl.load(SumScale).to(tl.float32)
        # The sum is rounded once, so all of it goes on as x.
        x = total.to(x.dtype)
        residual = tl.zeros_like(x)
    store_sum_and_norm(Sum, Out, Scale, row, column, x, residual, weight, eps, WIDTH)


def build_norm(problem: NormProblem, device: Device, quantized: bool = False) -> Run:
    groups, warps = groups_and_warps(problem.width)

    def run(
        x: Tensor,
        residual: Tensor,
        weight: Tensor,
        eps: float,
        output_weight: Tensor | None = None,
        scale: Tensor | None = None,
    ) -> tuple[Tensor | Quantized, Tensor]:
        new_residual = torch.empty_like(x)
        out = RowOutput.like(x, problem.width, quantized, device)
        _add_norm[(len(x),)](
            x,
            residual,
            weight,
            output_weight,
            scale,
            new_residual,
            out.values,
            out.scale,
            eps,
            WIDTH=problem.width,
            GROUPS=groups,
            num_warps=warps,
            **overlapping(device),
        )
        return out.result, new_residual

    return run


build_norm_quantizing = partial(build_norm, quantized=True)


@for_any_tensor_size
@triton.jit
def _silu_mul(
    GateUp: tl.tensor,
    Out: tl.tensor,
    Scale: tl.tensor,
    WIDTH: tl.constexpr,
    GROUPS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    pdl_wait(OVERLAP)
    row = tl.program_id(0).to(tl.int64)
    group = tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)
    column = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    Gate = GateUp + row * (2 * WIDTH) + column
    gate = tl.load(Gate, mask=column < WIDTH, other=0.0).to(tl.float32)
    up = tl.load(Gate + WIDTH, mask=column < WIDTH, other=0.0).to(tl.float32)
    if ACTIVATION == "clamped_swiglu":
        # A NaN must pass through, so that it reaches the logits.
        gate = tl.minimum(gate, _SWIGLU_LIMIT, propagate_nan=tl.PropagateNan.ALL)
        up = tl.clamp(up, -_SWIGLU_LIMIT, _SWIGLU_LIMIT, propagate_nan=tl.PropagateNan.ALL) + 1
        logit = _SWIGLU_ALPHA * gate
    elif ACTIVATION == "gelu_tanh":
        logit = gate * (_GELU_LINEAR + _GELU_CUBIC * gate * gate)
    else:
        logit = gate
    store_row(Out, Scale, row, group, (gate * tl.sigmoid(logit) * up).to(GateUp.dtype.element_ty), WIDTH)


def build_silu(problem: SiluProblem, device: Device, quantized: bool = False) -> Run:
    programs = cdiv(problem.width, _SILU_GROUPS_PER_PROGRAM * GROUP.value)

    def run(gate_up: Tensor, activation: Activation = "silu") -> Tensor | Quantized:
        out = RowOutput.like(gate_up, problem.width, quantized, device)
        _silu_mul[len(gate_up), programs](
            gate_up,
            out.values,
            out.scale,
            problem.width,
            _SILU_GROUPS_PER_PROGRAM,
            problem.activation,
            **overlapping(device),
        )
        return out.result

    return run


build_silu_quantizing = partial(build_silu, quantized=True)


@for_any_tensor_size
@triton.jit
def _soft_cap(
    X: tl.tensor,
    Out: tl.tensor,
    cap: float,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    pdl_wait(OVERLAP)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    offset = tl.program_id(0).to(tl.int64) * WIDTH + column
    x = tl.load(X + offset, mask=column < WIDTH, other=0.0).to(tl.float32) / cap
    # Triton has no portable tanh. The sigmoid's form cancels near zero, where the series serves.
    tanh = tl.where(tl.abs(x) < 0.05, x * (1 - x * x / 3), 2 * tl.sigmoid(2 * x) - 1)
    tl.store(Out + offset, tanh * cap, mask=column < WIDTH)


def build_soft_cap(problem: SoftCapProblem, device: Device) -> Run:
    def run(x: Tensor, cap: float) -> Tensor:
        out = torch.empty_like(x)
        _soft_cap[len(x), cdiv(problem.width, _SOFT_CAP_COLUMNS)](
            x, out, cap, problem.width, _SOFT_CAP_COLUMNS, **overlapping(device)
        )
        return out

    return run


@for_any_tensor_size
@triton.jit
def _embed(
    Table: tl.tensor,
    Pool: tl.tensor,
    Places: tl.tensor,
    Out: tl.tensor,
    Residual: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    pdl_wait(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    row = tl.load(Pool + tl.load(Places + token)).to(tl.int64)
    values = tl.load(Table + row * WIDTH + column, mask=column < WIDTH)
    tl.store(Out + token * WIDTH + column, values, mask=column < WIDTH)
    tl.store(Residual + token * WIDTH + column, tl.zeros_like(values), mask=column < WIDTH)


def build_embed(problem: EmbedProblem, device: Device) -> Run:
    # It follows `prepare_step`, which must end first. Later kernels may start early.
    options = overlapping(device)
    options.pop("launch_pdl", None)

    def run(table: Tensor, ids: TokenIds) -> tuple[Tensor, Tensor]:
        out = table.new_empty((len(ids.places), problem.width))
        residual = torch.empty_like(out)
        _embed[len(out), cdiv(problem.width, _EMBED_COLUMNS)](
            table, *ids, out, residual, problem.width, _EMBED_COLUMNS, **options
        )
        return out, residual

    return run
