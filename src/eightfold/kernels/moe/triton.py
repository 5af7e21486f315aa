"""The grouped GEMM in Triton, which reuses the dense kernel."""

from functools import partial

from eightfold.dispatch import Device, Run
from eightfold.kernels.gemm.tiles import Tiling
from eightfold.kernels.gemm.triton import Gemm
from eightfold.kernels.moe.op import GroupedProblem, as_grouped_linear


def build(
    problem: GroupedProblem, device: Device, fp8_dot: bool = False, tiling: Tiling | None = None
) -> Run:
    spread = problem.top_k if problem.x_per_token else 1
    gemm = Gemm(problem, device, fp8_dot, problem.experts, spread, tiling)
    return as_grouped_linear(gemm.launch)


build_w8a8 = partial(build, fp8_dot=True)
