"""Launches `sm90_gemm.cu`."""

import math
from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor

from eightfold.dispatch import Device, Run
from eightfold.kernels.fp8 import Quantized, cdiv
from eightfold.kernels.linear import LinearProblem
from eightfold.kernels.linear.sm90_tiles import Tiling, choose_tiling, ranked
from eightfold.kernels.linear.tiles import most_row_tiles
from eightfold.kernels.nvrtc import CudaKernel, tensor_map


class Gemm:
    """The kernel with its tiling settled. `experts` is the most that a call may have, or 0 for one weight."""

    def __init__(
        self, problem: LinearProblem, device: Device, experts: int = 0, tiling: Tiling | None = None
    ) -> None:
        assert problem.block is not None
        self._problem, self._sm_count = problem, device.sm_count
        self._tiles = tiles = tiling or choose_tiling(problem, device, experts)
        self._block = min(problem.block[0], problem.n), min(problem.block[1], problem.k)
        self._store_width = math.gcd(tiles.n, 64)
        if self._block[0] == problem.n:
            segment = tiles.n
        else:
            segment = math.gcd(tiles.width if tiles.panels > 1 else tiles.n, self._block[0])
        registers = range(tiles.width // 2)
        sums = ", ".join(f"%{index}" for index in registers)
        operands = f"{{{sums}}}, %{len(registers)}, %{len(registers) + 1}"
        self._kernel = CudaKernel(
            Path(__file__).with_name("sm90_gemm.cu"),
            device,
            tiles.shared_memory(experts),
            overlaps=True,
            **{name.upper(): value for name, value in asdict(tiles).items()},
            SEGMENT=segment if segment % 16 == 0 else 0,
            EXPERTS=experts,
            STORE_WIDTH=self._store_width,
            BFLOAT16=int(problem.dtype == torch.bfloat16),
            WGMMA_ARGUMENTS=f'"m64n{tiles.width}k32.f32.e4m3.e4m3 {operands}"',
            WGMMA_OUTPUTS=", ".join(f'"+f"(sum[{index}])' for index in registers),
        )

    def launch(
        self,
        x: Quantized,
        weight: Tensor,
        scale: Tensor,
        bias: Tensor | None = None,
        order: Tensor | None = None,
        starts: Tensor | None = None,
        row_weights: Tensor | None = None,
    ) -> Tensor:
        tiles, n, k = self._tiles, self._problem.n, self._problem.k
        m, experts = (len(x.codes), 1) if order is None else (len(order), len(weight))
        codes, weight = _with_aligned_rows(x.codes), _with_aligned_rows(weight.flatten(0, -2))
        out = codes.new_empty((m, n), dtype=self._problem.dtype)
        x_map = out_map = w_map = tensor_map(weight, (tiles.n, 128))
        if order is None:
            x_map = tensor_map(codes, (tiles.m, 128))
            out_map = tensor_map(out, (16, self._store_width))
        count = most_row_tiles(m, experts, tiles.m) * cdiv(n, tiles.n)
        self._kernel.launch(
            min(count, self._sm_count),
            128 * (tiles.consumers + 1),
            *(x_map, w_map, out_map, codes, x.scale, scale, bias, order, starts, row_weights, out),
            *(codes.stride(0), *x.scale.stride(), m, n, k, *self._block, experts, m // len(codes)),
        )
        return out


def _with_aligned_rows(matrix: Tensor) -> Tensor:
    """TMA needs it, and only an odd slice of a wider tensor lacks it."""
    if (matrix.stride(0) | matrix.data_ptr()) % 16 or matrix.stride(0) < matrix.shape[1]:
        return matrix.new_empty(matrix.shape).copy_(matrix)
    return matrix


def tilings(problem: LinearProblem, device: Device) -> list[Tiling]:
    return ranked(problem, device, 0)


def build(problem: LinearProblem, device: Device, tiling: Tiling | None = None) -> Run:
    gemm = Gemm(problem, device, tiling=tiling)
    return lambda x, weight, scale, block, bias=None, out_dtype=None: gemm.launch(x, weight, scale, bias)
