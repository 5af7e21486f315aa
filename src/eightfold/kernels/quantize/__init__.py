"""Quantizing a tensor to FP8, block by block."""

from dataclasses import dataclass

from torch import Tensor

from eightfold.dispatch import Device, Draw, Kernel, Op, Problem, build_from
from eightfold.kernels.common import rounding_tolerance, triton_objections
from eightfold.kernels.fp8 import GROUP, Block, quantize


@dataclass(frozen=True, kw_only=True)
class QuantizeProblem(Problem):
    width: int
    block: Block = (1, GROUP)

    def describe(self) -> str:
        return f"width {self.width}, blocks {self.block[0]}x{self.block[1]}"


def make_inputs(problem: QuantizeProblem, tokens: int, _: bool, draw: Draw) -> tuple[Tensor, Block]:
    return draw.activations(tokens, problem.width, problem.dtype), problem.block


def _objections(problem: QuantizeProblem, device: Device) -> list[str]:
    objections = triton_objections(problem, device)
    if problem.block != (1, GROUP):
        objections.append(f"makes 1x{GROUP} blocks only")
    return objections


QUANTIZE = Op(
    name="quantize",
    reference=quantize,
    make_inputs=make_inputs,
    tolerance=rounding_tolerance(0.01),  # it bears on the scales alone, which are float32
    kernels=(Kernel("triton", _objections, build_from(f"{__name__}.portable")),),
)
