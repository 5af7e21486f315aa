"""Quantizing a tensor to FP8, block by block."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

from torch import Tensor

from eightfold.dispatch import Device, Draw, Kernel, Op, Problem, Run, build_from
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


def then_quantize(
    base: Op,
    reference: Run,
    *kernels: Kernel,
    width: Callable[[Any], int] = attrgetter("width"),
    cancels: bool = False,
) -> Op:
    """The fusion of `base` with quantizing its first result, which is `width(problem)` wide."""

    def unfused(problem: Problem, bind: Callable[[Op, Problem], Run]) -> Run:
        first = bind(base, problem)
        second = bind(QUANTIZE, QuantizeProblem(dtype=problem.dtype, width=width(problem)))

        def run(*arguments: Any) -> Any:
            result = first(*arguments)
            if isinstance(result, Tensor):
                return second(result, (1, GROUP))
            return second(result[0], (1, GROUP)), *result[1:]

        return run

    name = f"{base.name}_quantize"
    return replace(
        base, name=name, reference=reference, kernels=kernels, unfused=unfused, base=base, cancels=cancels
    )
