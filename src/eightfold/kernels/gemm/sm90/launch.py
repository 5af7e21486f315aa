"""Launches `sm90_gemm.cu`."""

import math
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from eightfold.dispatch import Device, Run
from eightfold.kernels.common.fp8 import GROUP, Quantized, cdiv
from eightfold.kernels.common.nvrtc import CudaKernel, tensor_map
from eightfold.kernels.gemm.op import LinearProblem
from eightfold.kernels.gemm.sm90.common import wgmma_macros, with_aligned_rows
from eightfold.kernels.gemm.sm90.tiles import TURN, Tiling, ranked
from eightfold.kernels.gemm.tiles import most_row_tiles


class Gemm:
    """The kernel with its tiling settled. `experts` is the most that a call may have, or 0 for one weight.

    If it is `gated`, a launch returns `quantize(silu_mul(result))`.
    """

    def __init__(
        self,
        problem: LinearProblem,
        device: Device,
        experts: int = 0,
        tiling: Tiling | None = None,
        gated: bool = False,
    ) -> None:
        assert problem.block is not None
        self._problem, self._sm_count, self._gated = problem, device.sm_count, gated
        self._tiles = tiles = tiling or ranked(problem, device, experts, gated)[0]
        self._block = min(problem.block[0], problem.n), min(problem.block[1], problem.k)
        self._store_width = math.gcd(tiles.n, 64)
        self._kernel = CudaKernel(
            Path(__file__).with_name("sm90_gemm.cu"),
            device,
            tiles.shared_memory(experts, gated),
            overlaps=True,
            **{name.upper(): value for name, value in asdict(tiles).items()},
            SEGMENT=tiles.segment(problem),
            EXPERTS=experts,
            GATED=int(gated),
            STORE_WIDTH=self._store_width,
            BIAS=int(problem.bias),
            BFLOAT16=int(problem.dtype == torch.bfloat16),
            **wgmma_macros(tiles.width),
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
    ) -> Tensor | Quantized:
        assert (bias is not None) == self._problem.bias
        tiles, n, k = self._tiles, self._problem.n, self._problem.k
        m, experts = (len(x.codes), 1) if order is None else (len(order), len(weight))
        codes, weight = with_aligned_rows(x.codes), with_aligned_rows(weight.flatten(0, -2))
        if self._gated:
            out, out_scale = codes.new_empty((m, n // 2)), x.scale.new_empty((m, n // 2 // GROUP))
        else:
            out, out_scale = codes.new_empty((m, n), dtype=self._problem.dtype), None

        scale_run, w_rows = _aligned_run(x.scale), tiles.n // (2 if self._gated else tiles.cluster)
        x_map = x_scale_map = out_map = w_map = tensor_map(weight, (w_rows, GROUP))  # stands in where unused
        if order is None:
            x_map = tensor_map(codes, (min(m, tiles.m), GROUP))
            if scale_run == TURN:
                x_scale_map = tensor_map(x.scale, (min(m, tiles.m), TURN))
            if not self._gated:
                out_map = tensor_map(out, (64, self._store_width))

        count = most_row_tiles(m, experts, tiles.m * tiles.cluster) * cdiv(n, tiles.n)
        self._kernel.launch(
            min(count, self._sm_count // tiles.cluster) * tiles.cluster,
            128 * (tiles.consumers + 1),
            *(x_map, w_map, x_scale_map, out_map),
            *(codes, x.scale, scale, bias, order, starts, row_weights, out, out_scale),
            *(codes.stride(0), *x.scale.stride(), scale_run, m, n, k, *self._block, experts, m // len(codes)),
        )
        return out if out_scale is None else Quantized(out, out_scale)


def _aligned_run(scale: Tensor) -> int:
    """How many neighbours in a row one aligned copy can take."""
    if scale.stride(1) != 1 or scale.stride(0) < scale.shape[1]:
        return 1
    return math.gcd(TURN, scale.shape[1], scale.stride(0), scale.data_ptr() // scale.itemsize)


def tilings(problem: LinearProblem, device: Device) -> list[Tiling]:
    return ranked(problem, device, 0)


def build(problem: LinearProblem, device: Device, tiling: Tiling | None = None, gated: bool = False) -> Run:
    gemm = Gemm(problem, device, 0, tiling, gated)
    return lambda x, weight, scale, block, bias=None, out_dtype=None: gemm.launch(x, weight, scale, bias)


build_gated = partial(build, gated=True)
