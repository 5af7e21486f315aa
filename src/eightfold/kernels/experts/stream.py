"""The grouped GEMM on the weight-streaming kernel."""

from eightfold.dispatch import Device, Run
from eightfold.kernels.experts import GroupedProblem, as_grouped_linear
from eightfold.kernels.linear.stream import Stream
from eightfold.kernels.linear.stream_tiles import Form, Tiling, ranked


def tilings(problem: GroupedProblem, device: Device, gated: bool = False) -> list[Tiling]:
    return ranked(problem, device, Form(gated=gated, experts=problem.experts))


def build(problem: GroupedProblem, device: Device, tiling: Tiling | None = None, gated: bool = False) -> Run:
    return as_grouped_linear(
        Stream(problem, device, Form(gated=gated, experts=problem.experts), tiling).launch
    )
