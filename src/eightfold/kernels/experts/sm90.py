"""The grouped GEMM on Hopper's kernel."""

from eightfold.dispatch import Device, Run
from eightfold.kernels.experts import GroupedProblem, as_grouped_linear
from eightfold.kernels.linear.sm90 import Gemm


def build(problem: GroupedProblem, device: Device) -> Run:
    gemm = Gemm(problem, device, problem.experts)
    return as_grouped_linear(gemm.launch)
