"""The grouped GEMM on the dense GEMM's CUDA kernels. `build` and `tilings` are for weight streaming."""

from functools import partial

from eightfold.dispatch import Device, Run
from eightfold.kernels.gemm.sm75.launch import Sm75Gemm
from eightfold.kernels.gemm.sm90.launch import Sm90Gemm
from eightfold.kernels.gemm.sm90.stream import Stream
from eightfold.kernels.gemm.sm90.stream_tiles import Form, Tiling, ranked
from eightfold.kernels.moe.op import GroupedProblem, as_grouped_linear


def _form(problem: GroupedProblem, gated: bool) -> Form:
    return Form(gated=gated, experts=problem.experts, early_routes=problem.early_routes)


def tilings(problem: GroupedProblem, device: Device, gated: bool = False) -> list[Tiling]:
    return ranked(problem, device, _form(problem, gated))


def build(problem: GroupedProblem, device: Device, tiling: Tiling | None = None, gated: bool = False) -> Run:
    stream = Stream(problem, device, _form(problem, gated), tiling)
    return as_grouped_linear(stream.launch)


def build_sm75(problem: GroupedProblem, device: Device) -> Run:
    return as_grouped_linear(Sm75Gemm(problem, device).launch)


def build_sm90(problem: GroupedProblem, device: Device, gated: bool = False) -> Run:
    return as_grouped_linear(Sm90Gemm(problem, device, problem.experts, gated=gated).launch)


build_gated = partial(build_sm90, gated=True)
