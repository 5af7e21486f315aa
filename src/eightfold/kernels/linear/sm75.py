"""Launches `sm75_gemm.cu`."""

from pathlib import Path

import torch
from torch import Tensor

from eightfold.dispatch import Device, Run
from eightfold.kernels.fp8 import Block, cdiv
from eightfold.kernels.linear import LinearProblem
from eightfold.kernels.nvrtc import CudaKernel

_WARPS = 8


def build(problem: LinearProblem, device: Device) -> Run:
    n, k = problem.n, problem.k
    tokens = min(problem.tokens.high or 32, 32)
    # Two row tiles halve the reads of x, if that still leaves every SM a few blocks.
    rows = 32 if cdiv(n, 32) >= 2 * device.sm_count else 16
    kernel = CudaKernel(
        Path(__file__).with_name("sm75_gemm.cu"),
        device,
        shared_memory=4 * _WARPS * tokens * rows,
        TOKEN_TILES=tokens // 8,
        ROW_TILES=rows // 16,
        WARPS=_WARPS,
    )

    def run(
        x: Tensor,
        weight: Tensor,
        scale: Tensor,
        block: Block,
        bias: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        out = x.new_empty((len(x), n))
        sizes = len(x), n, k, x.stride(0), weight.stride(0), min(block[0], n), min(block[1], k)
        kernel.launch((cdiv(n, rows), cdiv(len(x), tokens)), 32 * _WARPS, x, weight, scale, bias, out, *sizes)
        return out

    return run
