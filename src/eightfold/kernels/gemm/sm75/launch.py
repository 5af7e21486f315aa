"""Launches `sm75_gemm.cu`."""

from pathlib import Path

from torch import Tensor

from eightfold.dispatch import Device, Run
from eightfold.kernels.common.fp8 import cdiv
from eightfold.kernels.common.nvrtc import CudaKernel
from eightfold.kernels.gemm.op import LinearProblem, as_linear, rows_and_experts
from eightfold.kernels.gemm.tiles import most_row_tiles

_WARPS = 8


class Sm75Gemm:
    """Launches the kernel with a fixed tiling."""

    def __init__(self, problem: LinearProblem, device: Device) -> None:
        n = problem.n
        k = problem.k
        self._n = n
        self._k = k
        block_n, block_k = problem.block or (n, k)
        self._block = (min(block_n, n), min(block_k, k))
        self._tokens = 16 if problem.rows <= 16 else 32
        # Two row tiles halve the reads of x. They need enough thread blocks to leave a few for every SM,
        # and an FP8 weight to fit in the registers.
        enough_blocks = problem.matrices * cdiv(n, 32) >= 2 * device.sm_count
        self._rows = 32 if problem.block and enough_blocks else 16
        self._kernel = CudaKernel(
            Path(__file__).with_name("sm75_gemm.cu"),
            device,
            shared_memory=4 * _WARPS * self._tokens * self._rows,
            TOKEN_TILES=self._tokens // 8,
            ROW_TILES=self._rows // 16,
            WARPS=_WARPS,
            WEIGHT_BYTES=1 if problem.block else 2,
        )

    def launch(
        self,
        x: Tensor,
        weight: Tensor,
        scale: Tensor | None,
        bias: Tensor | None = None,
        order: Tensor | None = None,
        starts: Tensor | None = None,
        row_weights: Tensor | None = None,
    ) -> Tensor:
        m, experts = rows_and_experts(x, weight, order)
        out = x.new_empty((m, self._n))
        self._kernel.launch(
            most_row_tiles(m, experts, self._tokens) * cdiv(self._n, self._rows),
            32 * _WARPS,
            x,
            weight,
            scale,
            bias,
            order,
            starts,
            row_weights,
            out,
            m,
            self._n,
            self._k,
            x.stride(0),
            weight.stride(-2),
            *self._block,
            experts,
            m // len(x),
        )
        return out


def build(problem: LinearProblem, device: Device) -> Run:
    return as_linear(Sm75Gemm(problem, device).launch)
