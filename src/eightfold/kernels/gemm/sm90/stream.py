"""Launches `sm90_stream.cu`."""

from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor

from eightfold.dispatch import Device, Run
from eightfold.kernels.common.fp8 import GROUP, Quantized, cdiv
from eightfold.kernels.common.nvrtc import CudaKernel, TensorMap, tensor_map
from eightfold.kernels.gemm.op import LinearProblem, as_linear, as_norm_linear, rows_and_experts
from eightfold.kernels.gemm.sm90.common import wgmma_macros, with_aligned_rows
from eightfold.kernels.gemm.sm90.stream_tiles import Form, Tiling, ranked
from eightfold.kernels.gemm.tiles import most_row_tiles


class Stream:
    """Launches the weight-streaming GEMM with a fixed tiling."""

    def __init__(
        self, problem: LinearProblem, device: Device, form: Form, tiling: Tiling | None = None
    ) -> None:
        assert problem.block is not None
        self._problem = problem
        self._halves = 2 if form.gated else 1
        tiles = tiling or ranked(problem, device, form)[0]
        self._tiles = tiles
        self._block_rows = min(problem.block[0], problem.n)
        self._loaders = 1 if form.fp8_x else 4
        # With experts. Two blocks on an SM overlap one's epilogue with the other's loads.
        self._persistent_blocks = device.sm_count * (1 if tiles.is_spread(form) else 2)
        pacing = tiles.pacing(problem, form)
        self._fetch_bytes = pacing.fetch_bytes
        self._kernel = CudaKernel(
            Path(__file__).with_name("sm90_stream.cu"),
            device,
            tiles.launch_shared_memory(device, form),
            overlaps=True,
            **{name.upper(): int(value) for name, value in (asdict(tiles) | form._asdict()).items()},
            ACTIVATION=problem.gate_activation.upper(),
            LOADERS=self._loaders,
            LEAD_BYTES=pacing.lead_bytes,
            PAUSE_NS=pacing.pause_ns,
            BLOCK_SCALES=int(problem.block[1] == GROUP and problem.block[0] % 8 == 0),
            CONSTANT_WEIGHT=int(problem.constant_weight),
            BFLOAT16=int(problem.dtype == torch.bfloat16),
            HALF_STEP=int(problem.k % GROUP != 0),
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
        """`norm` is (residual, RMSNorm weight, output tensor for the new residual, epsilon)."""
        tiles = self._tiles
        n = self._problem.n
        k = cdiv(self._problem.k, GROUP) * GROUP
        x_scale = None
        if isinstance(x, Quantized):
            x, x_scale = x
        x = with_aligned_rows(x)
        width = n // self._halves
        m, experts = rows_and_experts(x, weight, order)
        out = x.new_empty((m, width), dtype=self._problem.dtype)
        weight = with_aligned_rows(weight.flatten(0, -2))
        w_map = self._map_weight(weight)
        x_map = w_map  # a placeholder: only FP8 activations are loaded by TMA
        x_scale_strides: tuple[int, ...] = (0, 0)
        if x_scale is not None:
            x_map = tensor_map(x, (m, GROUP))
            x_scale_strides = x_scale.stride()
        blocks = cdiv(n, tiles.rows) * tiles.splits
        if order is not None:
            blocks = min(blocks * most_row_tiles(m, experts, tiles.tokens), self._persistent_blocks)
        residual, norm_weight, new_residual, eps = norm or (None, None, None, 0)
        self._kernel.launch(
            blocks,
            32 * (5 + self._loaders),
            w_map,
            x_map,
            x,
            residual,
            norm_weight,
            bias,
            x_scale,
            scale,
            row_weights,
            order,
            starts,
            out,
            new_residual,
            x.stride(0),
            *x_scale_strides,
            m,
            n,
            k,
            self._block_rows,
            experts,
            m // len(x),
            float(eps),
        )
        return out

    def _map_weight(self, weight: Tensor) -> TensorMap:
        """Maps it as [8-row group, gate or up, K step, row, byte], so one copy gets a long run of a row."""
        tiles = self._tiles
        halves = self._halves
        stride = weight.stride(0)
        half = self._problem.n // halves
        groups = (len(weight) - (halves - 1) * half) // 8
        k = self._problem.k
        run = k if k % GROUP else GROUP  # TMA fills in zeros only past the end of an axis
        view = weight.as_strided(
            (groups, halves, k // run, 8, run),
            (8 * stride, half * stride, GROUP, stride, 1),
        )
        box = tiles.rows // 8 // halves, halves, tiles.depth, 8, GROUP
        return tensor_map(view, box, self._fetch_bytes)


def tilings(problem: LinearProblem, device: Device, **form: bool) -> list[Tiling]:
    return ranked(problem, device, Form(**form))


def build(problem: LinearProblem, device: Device, tiling: Tiling | None = None, **form: bool) -> Run:
    stream = Stream(problem, device, Form(**form), tiling)
    return as_norm_linear(stream.launch) if form.get("norm") else as_linear(stream.launch)
