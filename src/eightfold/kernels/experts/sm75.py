"""The grouped GEMM on Turing's tensor cores."""

from eightfold.dispatch import Device, Run
from eightfold.kernels.experts import GroupedProblem, as_grouped_linear
from eightfold.kernels.linear.sm75 import Gemm


def build(problem: GroupedProblem, device: Device) -> Run:
    gemm = Gemm(problem, device)
    return as_grouped_linear(gemm.launch)
