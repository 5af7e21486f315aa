"""Launches `sm75_gemm.cu`."""

from pathlib import Path

from torch import Tensor

from eightfold.dispatch import Device, Run
from eightfold.kernels.common.fp8 import cdiv
from eightfold.kernels.common.nvrtc import CudaKernel
from eightfold.kernels.gemm.op import LinearProblem
from eightfold.kernels.gemm.tiles import most_row_tiles

_WARPS = 8


class Gemm:
    """The kernel with its tiling settled."""

    def __init__(self, problem: LinearProblem, device: Device) -> None:
        self._n, self._k = n, k = problem.n, problem.k
        self._block = [min(size, whole) for size, whole in zip(problem.block or (n, k), (n, k), strict=True)]
        self._tokens = 16 if problem.rows <= 16 else 32
        # Two row tiles halve the reads of x, if that still leaves every SM a few blocks, and registers allow.
        self._rows = 32 if problem.block and problem.matrices * cdiv(n, 32) >= 2 * device.sm_count else 16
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
        m, experts = (len(x), 1) if order is None else (len(order), len(weight))
        out = x.new_empty((m, self._n))
        self._kernel.launch(
            most_row_tiles(m, experts, self._tokens) * cdiv(self._n, self._rows),
            32 * _WARPS,
            *(x, weight, scale, bias, order, starts, row_weights, out),
            *(m, self._n, self._k, x.stride(0), weight.stride(-2), *self._block, experts, m // len(x)),
        )
        return out


def build(problem: LinearProblem, device: Device) -> Run:
    gemm = Gemm(problem, device)
    return lambda x, weight, scale, block, bias=None, out_dtype=None: gemm.launch(x, weight, scale, bias)
