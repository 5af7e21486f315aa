"""The ops that work on one token's row at a time: quantization, norms, activations and embedding."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from eightfold.dispatch import Device, Draw, Kernel, Op, Problem, Residual, Run, build_from
from eightfold.kernels.common.contracts import rounding_tolerance, triton_objections
from eightfold.kernels.common.fp8 import GROUP, Quantized, ScaleBlock, quantize

_TRIAL_VOCABULARY = 300

Activation = Literal["silu", "gelu_tanh", "clamped_swiglu"]
GELU_LINEAR = math.sqrt(8 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR
# Of "clamped_swiglu", which is gpt-oss's.
SWIGLU_LIMIT = 7.0
SWIGLU_ALPHA = 1.702


def named_unless_silu(activation: Activation) -> tuple[Activation, ...]:
    """The activation as an op's last argument, or as a problem's private feature.

    SiLU is left out of both, because a registered kernel assumes it and takes no such argument.
    """
    return () if activation == "silu" else (activation,)


@dataclass(frozen=True, kw_only=True)
class QuantizeProblem(Problem):
    width: int
    block: ScaleBlock = (1, GROUP)

    def describe(self) -> str:
        return f"width {self.width}, blocks {self.block[0]}x{self.block[1]}"


@dataclass(frozen=True, kw_only=True)
class NormProblem(Problem):
    width: int
    output_norm: bool = False  # x is normed before it is added
    scaled: bool = False  # and then the sum is multiplied by a number

    def describe(self) -> str:
        return (
            f"width {self.width}"
            + (", output norm" if self.output_norm else "")
            + (", scaled" if self.scaled else "")
        )

    def private_features(self) -> list[str]:
        return ["a norm before the residual add"] if self.output_norm else []


@dataclass(frozen=True, kw_only=True)
class PlainNormProblem(Problem):
    width: int
    adds: bool = False  # something is added to the norm's result

    def describe(self) -> str:
        return f"width {self.width}" + (", adding" if self.adds else "")


@dataclass(frozen=True, kw_only=True)
class SoftCapProblem(Problem):
    width: int

    def describe(self) -> str:
        return f"width {self.width}"


@dataclass(frozen=True, kw_only=True)
class SiluProblem(Problem):
    width: int  # the output's width; the input is twice as wide
    activation: Activation = "silu"

    def describe(self) -> str:
        return ", ".join([f"width {self.width}", *self.private_features()])

    def private_features(self) -> list[str]:
        return [*named_unless_silu(self.activation)]

    def arguments(self, gate_up: Tensor) -> tuple[Any, ...]:
        return gate_up, *named_unless_silu(self.activation)


class TokenIds(NamedTuple):
    """Token t is `pool[places[t]]`."""

    pool: Tensor  # int32
    places: Tensor  # int32 [M]


@dataclass(frozen=True, kw_only=True)
class EmbedProblem(Problem):
    width: int

    def describe(self) -> str:
        return f"width {self.width}"


def rms_norm(x: Tensor, weight: Tensor | float, eps: float) -> Tensor:
    """Over the last axis, in float32."""
    x = x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def norm(x: Tensor, weight: Tensor, eps: float, addend: Tensor | None = None) -> Tensor:
    """`x` and `addend` are contiguous [M, width]. Returns the norm of x, plus `addend`."""
    normed = rms_norm(x, weight, eps)
    return (normed if addend is None else normed + addend).to(x.dtype)


def add_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float,
    output_weight: Tensor | None = None,
    scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`x` and `residual` are contiguous [M, width]. Returns the norm of their sum, and the sum.

    With an `output_weight`, x is normed with that first, and the sum is multiplied by any `scale`, [1].
    """
    if output_weight is None:
        residual = x + residual
    else:
        total = rms_norm(x, output_weight, eps) + residual
        residual = (total if scale is None else total * scale).to(x.dtype)
    return rms_norm(residual, weight, eps).to(x.dtype), residual


def add_norm_quantize(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float,
    output_weight: Tensor | None = None,
    scale: Tensor | None = None,
) -> tuple[Quantized, Tensor]:
    normed, residual = add_norm(x, residual, weight, eps, output_weight, scale)
    return quantize(normed), residual


def silu_mul(gate_up: Tensor, activation: Activation = "silu") -> Tensor:
    """`gate_up` is contiguous [M, 2 * width], the gate first. Returns activation(gate) * up.

    "clamped_swiglu" first clamps both, and multiplies by up + 1.
    """
    gate, up = gate_up.float().chunk(2, dim=-1)
    if activation == "silu":
        return (F.silu(gate) * up).to(gate_up.dtype)
    if activation == "clamped_swiglu":
        gate = gate.clamp(max=SWIGLU_LIMIT)
        up = up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT)
        return (gate * torch.sigmoid(SWIGLU_ALPHA * gate) * (up + 1)).to(gate_up.dtype)
    # The same as GELU's tanh form, whose 1 + tanh cancels for a negative gate.
    return (gate * torch.sigmoid(gate * (GELU_LINEAR + GELU_CUBIC * gate.square())) * up).to(gate_up.dtype)


def silu_mul_quantize(gate_up: Tensor, activation: Activation = "silu") -> Quantized:
    return quantize(silu_mul(gate_up, activation))


def soft_cap(x: Tensor, cap: float) -> Tensor:
    """`x` is contiguous [M, width]. Returns cap * tanh(x / cap)."""
    return (torch.tanh(x.float() / cap) * cap).to(x.dtype)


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
    arguments = x, residual, draw.uniform(0.3, 1.7, problem.width).to(problem.dtype), 0.3
    if not problem.output_norm:
        return arguments
    output_weight = draw.uniform(0.3, 1.7, problem.width).to(problem.dtype)
    return *arguments, output_weight, draw.uniform(0.4, 0.8, 1).to(problem.dtype) if problem.scaled else None


def _plain_norm_inputs(problem: PlainNormProblem, tokens: int, _: bool, draw: Draw) -> tuple[Any, ...]:
    x, addend, weight, eps = _norm_inputs(
        NormProblem(dtype=problem.dtype, width=problem.width), tokens, False, draw
    )
    return x, weight, eps, addend if problem.adds else None


def _soft_cap_inputs(problem: SoftCapProblem, tokens: int, _: bool, draw: Draw) -> tuple[Any, ...]:
    return draw.activations(tokens, problem.width, problem.dtype), 3.0


def _silu_inputs(problem: SiluProblem, tokens: int, _: bool, draw: Draw) -> tuple[Any, ...]:
    gate_up = draw.activations(tokens, 2 * problem.width, problem.dtype)
    if problem.activation == "clamped_swiglu":
        gate_up[:, ::3] *= 8  # so that many values pass each limit
    # The clamp keeps the product of two outliers inside float16.
    return problem.arguments(gate_up.clamp(-200, 200))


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

NORM = Op(
    name="norm",
    reference=norm,
    make_inputs=_plain_norm_inputs,
    tolerance=rounding_tolerance(2),
    kernels=(
        Kernel(
            "triton", triton_objections, build_from("eightfold.kernels.rowwise.triton", "build_plain_norm")
        ),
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

SOFT_CAP = Op(
    name="soft_cap",
    reference=soft_cap,
    make_inputs=_soft_cap_inputs,
    tolerance=rounding_tolerance(2),
    kernels=(
        Kernel("triton", triton_objections, build_from("eightfold.kernels.rowwise.triton", "build_soft_cap")),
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
