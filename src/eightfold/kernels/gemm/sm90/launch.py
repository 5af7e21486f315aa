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
from eightfold.kernels.gemm.op import LinearProblem, as_linear, rows_and_experts
from eightfold.kernels.gemm.sm90.common import wgmma_macros, with_aligned_rows
from eightfold.kernels.gemm.sm90.tiles import (
    CONSUMER_ROWS,
    MAX_BAND_ROWS,
    STAGES_PER_TURN,
    Tiling,
    choose_tilings,
    ranked,
)
from eightfold.kernels.gemm.tiles import most_row_tiles


class Sm90Gemm:
    """Launches the kernel with a fixed tiling. `experts` is the maximum for a call, or 0 for a dense GEMM.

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
        self._problem = problem
        self._sm_count = device.sm_count
        self._gated = gated
        tiles = tiling or ranked(problem, device, experts, gated)[0]
        self._tiles = tiles
        self._block = min(problem.block[0], problem.n), min(problem.block[1], problem.k)
        # A gated tile makes one group of codes, so the last is not moved left.
        self._last_column = problem.n if gated else tiles.last_column(problem)
        self._kernel = CudaKernel(
            Path(__file__).with_name("sm90_gemm.cu"),
            device,
            tiles.shared_memory(experts, gated),
            overlaps=True,
            **{name.upper(): value for name, value in asdict(tiles).items()},
            SEGMENT=tiles.segment(problem),
            EXPERTS=experts,
            GATED=int(gated),
            ACTIVATION=problem.gate_activation.upper(),
            SHORT_GROUP=int(gated and problem.n % (2 * GROUP) != 0),
            STORE_WIDTH=tiles.store_width,
            BIAS=int(problem.bias),
            BFLOAT16=int(problem.dtype == torch.bfloat16),
            **wgmma_macros(tiles.width),
        )

    def load(self) -> None:
        self._kernel.load()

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
        tiles = self._tiles
        n = self._problem.n
        k = self._problem.k
        m, experts = rows_and_experts(x.codes, weight, order)
        codes = with_aligned_rows(x.codes)
        weight = with_aligned_rows(weight.flatten(0, -2))
        if self._gated:
            out = codes.new_empty((m, n // 2))
            out_scale = x.scale.new_empty((m, cdiv(n // 2, GROUP)))
        else:
            out = codes.new_empty((m, n), dtype=self._problem.dtype)
            out_scale = None

        scales_per_copy = _scales_per_copy(x.scale)
        w_rows = tiles.n // (2 if self._gated else tiles.cluster)
        w_map = tensor_map(weight, (w_rows, GROUP))
        x_map = x_scale_map = out_map = w_map  # a placeholder for the maps that the kernel will not use
        if order is None:
            x_map = tensor_map(codes, (min(m, tiles.m), GROUP))
            if scales_per_copy == STAGES_PER_TURN:
                x_scale_map = tensor_map(x.scale, (min(m, tiles.m), STAGES_PER_TURN))
            if not self._gated:
                out_map = tensor_map(out, (CONSUMER_ROWS, tiles.store_width))

        height = tiles.m * tiles.cluster
        tile_count = most_row_tiles(m, experts, height) * cdiv(n, tiles.n)
        # Bands are equal, because a short last band would read the whole weight again for a few rows.
        band = cdiv(cdiv(m, height), cdiv(m, MAX_BAND_ROWS)) * height
        self._kernel.launch(
            min(tile_count, self._sm_count // tiles.cluster) * tiles.cluster,
            128 * (tiles.consumers + 1),
            x_map,
            w_map,
            x_scale_map,
            out_map,
            codes,
            x.scale,
            scale,
            bias,
            order,
            starts,
            row_weights,
            out,
            out_scale,
            codes.stride(0),
            *x.scale.stride(),
            scales_per_copy,
            m,
            n,
            k,
            *self._block,
            experts,
            m // len(codes),
            band,
            self._last_column,
        )
        return out if out_scale is None else Quantized(out, out_scale)


class DenseGemm:
    """Launches the binary whose tiles fit a call's token count. All of them give the same bits."""

    def __init__(self, problem: LinearProblem, device: Device, gated: bool) -> None:
        tilings = choose_tilings(problem, device, gated)
        gemms = {tiling: Sm90Gemm(problem, device, tiling=tiling, gated=gated) for tiling in set(tilings)}
        self._by_height = [gemms[tiling] for tiling in tilings]
        self._unloaded = list(gemms.values())

    def launch(self, x: Quantized, weight: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor | Quantized:
        # The first call loads every binary, so that no later call waits for the disk or the compiler.
        for gemm in self._unloaded:
            gemm.load()
        self._unloaded = []
        height = min(cdiv(len(x.codes), CONSUMER_ROWS), len(self._by_height))
        return self._by_height[height - 1].launch(x, weight, scale, bias)


def _scales_per_copy(scale: Tensor) -> int:
    """How many adjacent scales of a row one aligned copy can load."""
    if scale.stride(1) != 1 or scale.stride(0) < scale.shape[1]:
        return 1
    return math.gcd(STAGES_PER_TURN, scale.shape[1], scale.stride(0), scale.data_ptr() // scale.itemsize)


def served_tilings(problem: LinearProblem, device: Device, gated: bool = False) -> list[Tiling]:
    return list(dict.fromkeys(choose_tilings(problem, device, gated)))


def tilings(problem: LinearProblem, device: Device) -> list[Tiling]:
    return list(dict.fromkeys(served_tilings(problem, device) + ranked(problem, device, experts=0)))


def build(problem: LinearProblem, device: Device, tiling: Tiling | None = None, gated: bool = False) -> Run:
    if tiling is None:
        return as_linear(DenseGemm(problem, device, gated).launch)
    return as_linear(Sm90Gemm(problem, device, tiling=tiling, gated=gated).launch)


build_gated = partial(build, gated=True)
served_gated_tilings = partial(served_tilings, gated=True)
