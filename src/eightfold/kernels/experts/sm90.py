"""The grouped GEMM on Hopper's kernel."""

from eightfold.dispatch import Device, Run
from eightfold.kernels.experts import GroupedProblem
from eightfold.kernels.linear.sm90 import Gemm


def build(problem: GroupedProblem, device: Device) -> Run:
    gemm = Gemm(problem, device, problem.experts)
    return lambda x, weight, scale, block, order, starts, row_weights=None, out_dtype=None: gemm.launch(
        x, weight, scale, None, order, starts, row_weights
    )
