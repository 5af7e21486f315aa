"""The gated MLP's SiLU-multiply, alone or with the result quantized."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from eightfold.dispatch import Draw, Kernel, Op, Problem, build_from
from eightfold.kernels.common import rounding_tolerance, triton_objections
from eightfold.kernels.fp8 import Quantized, quantize
from eightfold.kernels.quantize import then_quantize


@dataclass(frozen=True, kw_only=True)
class SiluProblem(Problem):
    width: int  # of the result

    def describe(self) -> str:
        return f"width {self.width}"


def silu_mul(gate_up: Tensor) -> Tensor:
    """`gate_up` is contiguous [M, 2 * width], the gate first. Returns silu(gate) * up."""
    gate, up = gate_up.float().chunk(2, dim=-1)
    return (F.silu(gate) * up).to(gate_up.dtype)


def silu_mul_quantize(gate_up: Tensor) -> Quantized:
    return quantize(silu_mul(gate_up))


def make_inputs(problem: SiluProblem, tokens: int, _: bool, draw: Draw) -> tuple[Tensor]:
    # The clamp keeps the product of two outliers inside float16.
    return (draw.activations(tokens, 2 * problem.width, problem.dtype).clamp(-200, 200),)


SILU_MUL = Op(
    name="silu_mul",
    reference=silu_mul,
    make_inputs=make_inputs,
    tolerance=rounding_tolerance(2),
    kernels=(Kernel("triton", triton_objections, build_from(f"{__name__}.portable")),),
)

SILU_MUL_QUANTIZE = then_quantize(
    SILU_MUL,
    silu_mul_quantize,
    Kernel("triton", triton_objections, build_from(f"{__name__}.portable", "build_quantizing")),
)
