"""The ops that work on one token's row at a time: quantization, RMSNorm, SiLU-multiply and embedding."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from eightfold.dispatch import Device, Draw, Kernel, Op, Problem, Residual, Run, build_from
from eightfold.kernels.common.contracts import rounding_tolerance, triton_objections
from eightfold.kernels.common.fp8 import GROUP, Quantized, ScaleBlock, quantize

_TRIAL_VOCABULARY = 300


@dataclass(frozen=True, kw_only=True)
class QuantizeProblem(Problem):
    width: int
    block: ScaleBlock = (1, GROUP)

    def describe(self) -> str:
        return f"width {self.width}, blocks {self.block[0]}x{self.block[1]}"


@dataclass(frozen=True, kw_only=True)
class NormProblem(Problem):
    width: int

    def describe(self) -> str:
        return f"width {self.width}"


@dataclass(frozen=True, kw_only=True)
class SiluProblem(Problem):
    width: int  # the output's width; the input is twice as wide

    def describe(self) -> str:
        return f"width {self.width}"


class TokenIds(NamedTuple):
    """Token t is `pool[places[t]]`, so the host can refer to a sampled token that is still on the device."""

    pool: Tensor  # int32
    places: Tensor  # int32 [M]


@dataclass(frozen=True, kw_only=True)
class EmbedProblem(Problem):
    width: int

    def describe(self) -> str:
        return f"width {self.width}"


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Over the last axis, in float32."""
    x = x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def add_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """`x` and `residual` are contiguous [M, width]. Returns the norm of their sum, and the sum."""
    residual = x + residual
    return rms_norm(residual, weight, eps).to(x.dtype), residual


def add_norm_quantize(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Quantized, Tensor]:
    normed, residual = add_norm(x, residual, weight, eps)
    return quantize(normed), residual


def silu_mul(gate_up: Tensor) -> Tensor:
    """`gate_up` is contiguous [M, 2 * width], the gate first. Returns silu(gate) * up."""
    gate, up = gate_up.float().chunk(2, dim=-1)
    return (F.silu(gate) * up).to(gate_up.dtype)


def silu_mul_quantize(gate_up: Tensor) -> Quantized:
    return quantize(silu_mul(gate_up))


def embed(table: Tensor, ids: TokenIds) -> tuple[Tensor, Tensor]:
    """Returns the tokens' rows of the contiguous `table`, and zeros to start the residual stream."""
    x = table.index_select(0, ids.pool.index_select(0, ids.places))
    return x, torch.zeros_like(x)


def _quantize_inputs(problem: QuantizeProblem, tokens: int, _: bool, draw: Draw) -> tuple[Tensor, ScaleBlock]:
    return draw.activations(tokens, problem.width, problem.dtype), problem.block


def _norm_inputs(problem: NormProblem, tokens: int, _: bool, draw: Draw) -> tuple[Any, ...]:
    x = draw.activations(tokens, problem.width, problem.dtype)
    residual = draw.activations(tokens, problem.width, problem.dtype)
    # An epsilon as small as a real model's would go unnoticed if a kernel dropped it.
    return x, residual, draw.uniform(0.3, 1.7, problem.width).to(problem.dtype), 0.3


def _silu_inputs(problem: SiluProblem, tokens: int, _: bool, draw: Draw) -> tuple[Tensor]:
    # The clamp keeps the product of two outliers inside float16.
    return (draw.activations(tokens, 2 * problem.width, problem.dtype).clamp(-200, 200),)


def _embed_inputs(problem: EmbedProblem, tokens: int, _: bool, draw: Draw) -> tuple[Any, ...]:
    pool = draw.uniform(0, _TRIAL_VOCABULARY - 1, 2 * tokens).int()
    table = draw.normal(_TRIAL_VOCABULARY, problem.width).to(problem.dtype)
    return table, TokenIds(pool, draw.permutation(2 * tokens)[:tokens])


def _quantize_objections(problem: QuantizeProblem, device: Device) -> list[str]:
    objections = triton_objections(problem, device)
    if problem.block != (1, GROUP):
        objections.append(f"makes 1x{GROUP} blocks only")
    return objections


def then_quantize(base: Op, reference: Run, *kernels: Kernel, sums_may_cancel: bool = False) -> Op:
    """The fusion of `base` with quantizing its first result. It has the problem and arguments of `base`."""
    return replace(
        base,
        name=f"{base.name}_quantize",
        reference=reference,
        kernels=kernels,
        sums_may_cancel=sums_may_cancel,
    )


QUANTIZE = Op(
    name="quantize",
    reference=quantize,
    make_inputs=_quantize_inputs,
    tolerance=rounding_tolerance(0.01),  # this applies only to the scales, which are float32
    kernels=(
        Kernel(
            "triton", _quantize_objections, build_from("eightfold.kernels.rowwise.triton", "build_quantize")
        ),
    ),
)

ADD_NORM = Op(
    name="add_norm",
    reference=add_norm,
    make_inputs=_norm_inputs,
    tolerance=rounding_tolerance(2),
    kernels=(
        Kernel("triton", triton_objections, build_from("eightfold.kernels.rowwise.triton", "build_norm")),
    ),
    residual=Residual(argument=1, result=1),
)

ADD_NORM_QUANTIZE = then_quantize(
    ADD_NORM,
    add_norm_quantize,
    Kernel(
        "triton", triton_objections, build_from("eightfold.kernels.rowwise.triton", "build_norm_quantizing")
    ),
)

SILU_MUL = Op(
    name="silu_mul",
    reference=silu_mul,
    make_inputs=_silu_inputs,
    tolerance=rounding_tolerance(2),
    kernels=(
        Kernel("triton", triton_objections, build_from("eightfold.kernels.rowwise.triton", "build_silu")),
    ),
)

SILU_MUL_QUANTIZE = then_quantize(
    SILU_MUL,
    silu_mul_quantize,
    Kernel(
        "triton", triton_objections, build_from("eightfold.kernels.rowwise.triton", "build_silu_quantizing")
    ),
)

EMBED = Op(
    name="embed",
    reference=embed,
    make_inputs=_embed_inputs,
    tolerance=lambda *_: 0,
    kernels=(
        Kernel("triton", triton_objections, build_from("eightfold.kernels.rowwise.triton", "build_embed")),
    ),
)
