"""The grouped GEMM on Hopper's kernel."""

from functools import partial

from eightfold.dispatch import Device, Run
from eightfold.kernels.experts import GroupedProblem, as_grouped_linear
from eightfold.kernels.linear.sm90 import Gemm


def build(problem: GroupedProblem, device: Device, gated: bool = False) -> Run:
    return as_grouped_linear(Gemm(problem, device, problem.experts, gated=gated).launch)


build_gated = partial(build, gated=True)
