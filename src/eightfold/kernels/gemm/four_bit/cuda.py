"""Launches `w4a16_gemm.cu`."""

from pathlib import Path

import torch
from torch import Tensor

from eightfold.dispatch import Device, Run
from eightfold.kernels.common.fp8 import FP8, cdiv, next_power_of_two
from eightfold.kernels.common.nvrtc import CudaKernel
from eightfold.kernels.gemm.op import LinearProblem, as_linear, as_norm_linear, rows_and_experts
from eightfold.kernels.gemm.tiles import most_row_tiles
from eightfold.kernels.gemm.weight import E8M0, Weight
from eightfold.kernels.moe.op import GroupedProblem, as_grouped_linear

_WARPS = 8
_WARP_ROWS = 32
_STAGE_BYTES = _WARPS * _WARP_ROWS * 64  # one step of 128 columns for each warp
_SCALE_TYPES = {
    torch.float32: "FLOAT32",
    torch.float16: "FLOAT16",
    torch.bfloat16: "BFLOAT16",
    FP8: "E4M3",
    E8M0: "E8M0",
}


def _format_macros(problem: LinearProblem) -> dict[str, int | str]:
    macros: dict[str, int | str] = {
        "GROUP": problem.format.group,
        "SCALE_TYPE": _SCALE_TYPES[problem.scale_dtype],
        "ZERO_POINTS": int(problem.zero_points),
        "INTEGER": int(problem.format.is_integer),
    }
    if not problem.format.is_integer:
        # The low bytes of the table's 16 values in four words, and likewise the high bytes.
        planes = torch.tensor(problem.table).to(problem.dtype).view(torch.uint8).view(16, 2).T.contiguous()
        for name, words in zip(("LOW_BYTES", "HIGH_BYTES"), planes.view(torch.uint32).tolist(), strict=True):
            macros[name] = ", ".join(f"{word:#x}u" for word in words)
    return macros


def _row_warps(problem: LinearProblem, device: Device, tokens: int) -> int:
    """Warps with other rows share x in L1, so take as many as still leave two thread blocks for each SM."""
    warp_tiles = problem.matrices * cdiv(problem.rows, tokens) * cdiv(problem.n, _WARP_ROWS)
    return next((warps for warps in (4, 2) if warp_tiles >= 2 * warps * device.sm_count), 1)


def _launcher(problem: LinearProblem, device: Device, gated: bool, norm: bool = False) -> Run:
    n = problem.n
    tokens = min(max(next_power_of_two(problem.rows), 8), 32)
    row_warps = _row_warps(problem, device, tokens)
    # Two thread blocks must fit in an SM, and leave some of it to L1.
    stages = 4 if device.shared_memory >= 160 * 1024 else 2
    shared_memory = stages * _STAGE_BYTES
    kernel = CudaKernel(
        Path(__file__).with_name("w4a16_gemm.cu"),
        device,
        shared_memory,
        overlaps=device.overlaps_launches,
        TOKENS=tokens,
        WARPS=_WARPS,
        ROW_WARPS=row_warps,
        STAGES=stages,
        GATED=int(gated),
        ACTIVATION=problem.gate_activation.upper(),
        NORM=int(norm),
        BFLOAT=int(problem.dtype == torch.bfloat16),
        TURING=int(device.capability == 75),
        OVERLAP=int(device.overlaps_launches),
        CONSTANT_WEIGHT=int(problem.constant_weight),
        **_format_macros(problem),
    )

    def launch(
        x: Tensor,
        weight: Weight,
        _scale: None,
        bias: Tensor | None,
        order: Tensor | None = None,
        starts: Tensor | None = None,
        row_weights: Tensor | None = None,
        norm: tuple[Tensor, Tensor, Tensor, float] | None = None,
    ) -> Tensor:
        """`norm` is (residual, RMSNorm weight, output tensor for the new residual, epsilon)."""
        m, experts = rows_and_experts(x, weight.values, order)
        out = x.new_empty((m, n // 2 if gated else n))
        residual, norm_weight, new_residual, eps = norm or (None, None, None, 0)
        kernel.launch(
            most_row_tiles(m, experts, tokens) * cdiv(n, row_warps * _WARP_ROWS),
            32 * _WARPS,
            x.contiguous(),
            weight.values,
            weight.scale,
            weight.zero_points,
            weight.global_scale,
            bias,
            order,
            starts,
            row_weights,
            residual,
            norm_weight,
            new_residual,
            out,
            m,
            n,
            problem.k,
            experts,
            m // len(x),
            float(eps),
        )
        return out

    return launch


def build(problem: LinearProblem, device: Device, gated: bool = False, norm: bool = False) -> Run:
    launch = _launcher(problem, device, gated, norm)
    return as_norm_linear(launch) if norm else as_linear(launch)


def build_grouped(problem: GroupedProblem, device: Device, gated: bool = False) -> Run:
    return as_grouped_linear(_launcher(problem, device, gated))
