"""What both CUDA kernels for 4-bit weights are told about a problem, whatever their tiles."""

import torch

from eightfold.kernels.common.fp8 import FP8
from eightfold.kernels.gemm.op import LinearProblem
from eightfold.kernels.gemm.weight import E8M0
from eightfold.kernels.moe.op import GroupedProblem

_SCALE_TYPES = {
    torch.float32: "FP32",
    torch.float16: "FP16",
    torch.bfloat16: "BF16",
    FP8: "E4M3",
    E8M0: "E8M0",
}


def table_bytes(problem: LinearProblem) -> int:
    """The shared memory that `w4a16_decode.cuh` needs for its table."""
    return 0 if problem.format.is_integer else 256 * 32 * 4


def problem_macros(problem: LinearProblem) -> dict[str, int | str]:
    bits = torch.tensor(problem.table).to(problem.dtype).view(torch.uint16).tolist()
    routes_may_change = isinstance(problem, GroupedProblem) and not problem.early_routes
    return {
        "INTEGER": int(problem.format.is_integer),
        "VALUES": ", ".join(map(hex, bits)),
        "GROUP": problem.format.group,
        "SCALE_TYPE": _SCALE_TYPES[problem.scale_dtype],
        "ZERO_POINTS": int(problem.zero_points),
        "GLOBAL_SCALE": int(problem.global_scale),
        "BFLOAT16": int(problem.dtype == torch.bfloat16),
        "ACTIVATION": problem.gate_activation.upper(),
        "STARTS_EARLY": int(problem.constant_weight and not routes_may_change),
        "GROUPED": int(isinstance(problem, GroupedProblem)),
    }
