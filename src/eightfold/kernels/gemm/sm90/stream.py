"""Launches `sm90_stream.cu`."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from eightfold.dispatch import Device, Run
from eightfold.kernels.common.fp8 import GROUP, Quantized, cdiv
from eightfold.kernels.common.nvrtc import CudaKernel, tensor_map
from eightfold.kernels.gemm.op import LinearProblem
from eightfold.kernels.gemm.sm90.common import wgmma_macros, with_aligned_rows
from eightfold.kernels.gemm.sm90.stream_tiles import Form, Tiling, ranked
from eightfold.kernels.gemm.tiles import most_row_tiles


class Stream:
    """The kernel with its tiling settled."""

    def __init__(
        self, problem: LinearProblem, device: Device, form: Form, tiling: Tiling | None = None
    ) -> None:
        assert problem.block is not None
        self._problem, self._sm_count, self._halves = problem, device.sm_count, 2 if form.gated else 1
        self._tiles = tiles = tiling or ranked(problem, device, form)[0]
        self._block_rows, self._loaders = min(problem.block[0], problem.n), 1 if form.fp8_x else 4
        self._kernel = CudaKernel(
            Path(__file__).with_name("sm90_stream.cu"),
            device,
            tiles.claim(device, form),
            overlaps=True,
            **{name.upper(): int(value) for name, value in (asdict(tiles) | form._asdict()).items()},
            LOADERS=self._loaders,
            BLOCK_SCALES=int(problem.block[1] == GROUP and problem.block[0] % 8 == 0),
            CONSTANT_WEIGHT=int(problem.constant_weight),
            BFLOAT16=int(problem.dtype == torch.bfloat16),
            **wgmma_macros(tiles.columns(form)),
        )

    def launch(
        self,
        x: Tensor | Quantized,
        weight: Tensor,
        scale: Tensor,
        bias: Tensor | None = None,
        order: Tensor | None = None,
        starts: Tensor | None = None,
        row_weights: Tensor | None = None,
        norm: tuple[Tensor, Tensor, Tensor, float] | None = None,
    ) -> Tensor:
        """`norm` is the residual, the norm's weight, the place for the new residual, and epsilon."""
        tiles, n, k = self._tiles, self._problem.n, self._problem.k
        x, x_scale = x if isinstance(x, Quantized) else (x, None)
        x, width = with_aligned_rows(x), n // self._halves
        m, experts = (len(x), 1) if order is None else (len(order), len(weight))
        out = x.new_empty((m, width), dtype=self._problem.dtype)
        weight = with_aligned_rows(weight.flatten(0, -2))
        x_map = w_map = self._map_weight(weight)
        if x_scale is not None:
            x_map = tensor_map(x, (m, GROUP))
        blocks = cdiv(n, tiles.rows) * tiles.splits
        if order is not None:
            blocks = min(blocks * most_row_tiles(m, experts, tiles.tokens), self._sm_count)
        residual, norm_weight, new_residual, eps = norm or (None, None, None, 0)
        self._kernel.launch(
            blocks,
            32 * (5 + self._loaders),
            *(w_map, x_map, x, residual, norm_weight, bias, x_scale, scale, row_weights, order, starts),
            *(out, new_residual, x.stride(0), *((0, 0) if x_scale is None else x_scale.stride())),
            *(m, n, k, self._block_rows, experts, m // len(x), float(eps)),
        )
        return out

    def _map_weight(self, weight: Tensor) -> object:
        """As [8-row group, half, step, row, byte], so that one request takes a long piece of each row."""
        tiles, halves, stride = self._tiles, self._halves, weight.stride(0)
        half = self._problem.n // halves
        groups = (len(weight) - (halves - 1) * half) // 8
        view = weight.as_strided(
            (groups, halves, self._problem.k // GROUP, 8, GROUP),
            (8 * stride, half * stride, GROUP, stride, 1),
        )
        return tensor_map(view, (tiles.rows // 8 // halves, halves, tiles.depth, 8, GROUP))


def tilings(problem: LinearProblem, device: Device, **form: bool) -> list[Tiling]:
    return ranked(problem, device, Form(**form))


def build(problem: LinearProblem, device: Device, tiling: Tiling | None = None, **form: bool) -> Run:
    stream = Stream(problem, device, Form(**form), tiling)

    def after_norm(
        x: Tensor, residual: Tensor, norm: Tensor, eps: float, *linear: Any
    ) -> tuple[Tensor, Tensor]:
        (weight, scale, _, bias, _), total = linear, torch.empty_like(x)
        return stream.launch(x, weight, scale, bias, norm=(residual, norm, total, eps)), total

    if form.get("norm"):
        return after_norm
    return lambda x, weight, scale, block, bias=None, out_dtype=None: stream.launch(x, weight, scale, bias)
