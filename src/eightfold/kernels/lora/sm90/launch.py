"""Launches `sm90_shrink.cu` and `sm90_expand.cu`."""

from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from eightfold.dispatch import Device, Run
from eightfold.kernels.common.fp8 import cdiv
from eightfold.kernels.common.nvrtc import CudaKernel
from eightfold.kernels.gemm.sm90.common import with_aligned_rows
from eightfold.kernels.lora.op import RANK_UNIT, LoraProblem, Shrunk

_THREADS = 256
_COLUMNS = 256
_ROWS = 16


def _kernel(name: str, problem: LoraProblem, device: Device, **defines: int) -> CudaKernel:
    return CudaKernel(
        Path(__file__).with_name(f"sm90_{name}.cu"),
        device,
        shared_memory=0,
        overlaps=True,
        RANKS=problem.ranks,
        NORMED=int(problem.normed),
        ADAPTERS=min(problem.slots, _ROWS),
        BFLOAT16=int(problem.dtype == torch.bfloat16),
        **defines,
    )


def _row_blocks(problem: LoraProblem, rows: int) -> int:
    """The thread blocks along M: one for each adapter that each tile of rows could have."""
    return cdiv(rows, _ROWS) * min(problem.slots, _ROWS)


def build_shrink(problem: LoraProblem, device: Device) -> Run:
    kernel = _kernel("shrink", problem, device, K=problem.k, DEPTH=problem.depth)
    splits = problem.splits
    ranks = problem.ranks

    def run(
        x: Tensor,
        residual: Tensor | None,
        norm: Tensor | None,
        eps: float,
        a: Tensor,
        slots: Tensor,
        depth: int,
    ) -> Shrunk:
        parts = x.new_empty((splits, len(x), ranks), dtype=torch.float32)
        squares = parts.new_empty((splits, len(x))) if problem.normed else None
        blocks = _row_blocks(problem, len(x)) * splits * (ranks // RANK_UNIT)
        kernel.launch(
            blocks, _THREADS, x, residual, norm, a, slots, parts, squares, x.stride(0), len(x), float(eps)
        )
        return Shrunk(parts, squares)

    def run_without_norm(x: Tensor, a: Tensor, slots: Tensor, depth: int) -> Shrunk:
        return run(with_aligned_rows(x), None, None, 0, a, slots, depth)

    return run if problem.normed else run_without_norm


def build_expand(problem: LoraProblem, device: Device, gated: bool = False) -> Run:
    n0, n1, n2 = problem.padded_widths
    kernel = _kernel(
        "expand",
        problem,
        device,
        N0=n0,
        N1=n1,
        N2=n2,
        RANK=problem.rank,
        SPLITS=problem.splits,
        GATED=int(gated),
    )
    out_widths = problem.widths[:1] if gated else problem.widths
    columns = sum(cdiv(width, _COLUMNS) for width in out_widths)

    def run(y: Tensor, shrunk: Shrunk, b: Tensor, slots: Tensor, widths: tuple[int, ...]) -> Tensor:
        out = y.new_empty((len(y), sum(out_widths)))
        kernel.launch(_row_blocks(problem, len(y)) * columns, _THREADS, y, *shrunk, b, slots, out, len(y))
        return out

    return run


build_gated = partial(build_expand, gated=True)
