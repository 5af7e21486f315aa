"""Launches `w4a16_gemm.cu`."""

from pathlib import Path

import torch
from torch import Tensor

from eightfold.dispatch import Device, Run
from eightfold.kernels.common.fp8 import cdiv, next_power_of_two
from eightfold.kernels.common.nvrtc import CudaKernel
from eightfold.kernels.gemm.four_bit.op import FourBitProblem
from eightfold.kernels.gemm.op import rows_and_experts
from eightfold.kernels.gemm.tiles import most_row_tiles
from eightfold.kernels.moe.op import as_grouped_linear

_STEP = 128  # the columns of K that a warp takes at a time


def _table_bytes(problem: FourBitProblem) -> dict[str, str]:
    """The table as two macros: the low bytes of its 16 values in four words, and likewise the high bytes."""
    planes = torch.tensor(problem.table).to(problem.dtype).view(torch.uint8).view(16, 2).T.contiguous()
    low, high = planes.view(torch.uint32).tolist()
    return {
        "LOW_BYTES": ", ".join(f"{word:#x}u" for word in low),
        "HIGH_BYTES": ", ".join(f"{word:#x}u" for word in high),
    }


def _launcher(problem: FourBitProblem, device: Device) -> Run:
    n = problem.n
    k = problem.k
    tokens = min(max(next_power_of_two(problem.rows), 8), 32)
    # Taller tiles read x less often, and fewer warps share K more evenly, as long as the SMs stay full.
    blocks_per_sm = problem.matrices * cdiv(problem.rows, tokens) * cdiv(n, 32) / device.sm_count
    rows = 32 if blocks_per_sm >= 2 else 16
    warps = 4 if blocks_per_sm >= 4 or k <= 4 * _STEP else 8
    kernel = CudaKernel(
        Path(__file__).with_name("w4a16_gemm.cu"),
        device,
        4 * warps * tokens * rows,
        overlaps=False,
        TOKENS=tokens,
        ROWS=rows,
        WARPS=warps,
        GROUP=problem.coding.group,
        BFLOAT=int(problem.dtype == torch.bfloat16),
        **_table_bytes(problem),
    )

    def launch(
        x: Tensor,
        weight: Tensor,
        scale: Tensor,
        bias: Tensor | None,
        order: Tensor | None = None,
        starts: Tensor | None = None,
        row_weights: Tensor | None = None,
    ) -> Tensor:
        m, experts = rows_and_experts(x, weight, order)
        out = x.new_empty((m, n))
        blocks = most_row_tiles(m, experts, tokens) * cdiv(n, rows)
        kernel.launch(
            blocks,
            32 * warps,
            x.contiguous(),
            weight,
            scale,
            bias,
            order,
            starts,
            row_weights,
            out,
            m,
            n,
            k,
            experts,
            m // len(x),
        )
        return out

    return launch


def build(problem: FourBitProblem, device: Device) -> Run:
    launch = _launcher(problem, device)
    return lambda x, weight, scale, coding, bias=None, out_dtype=None: launch(x, weight, scale, bias)


def build_grouped(problem: FourBitProblem, device: Device) -> Run:
    return as_grouped_linear(_launcher(problem, device))
