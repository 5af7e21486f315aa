"""Launches `sm90_w4a16.cu`."""

from pathlib import Path

import torch
from torch import Tensor

from eightfold.dispatch import Device, Run
from eightfold.kernels.common.fp8 import cdiv
from eightfold.kernels.common.nvrtc import CudaKernel, tensor_map
from eightfold.kernels.gemm.four_bit.macros import problem_macros
from eightfold.kernels.gemm.four_bit.permute import arrange_for_wgmma
from eightfold.kernels.gemm.four_bit.sm90_tiles import Tiling, has_aligned_scales, ranked
from eightfold.kernels.gemm.op import LinearProblem, as_linear, rows_and_experts
from eightfold.kernels.gemm.sm90.common import wgmma_macros
from eightfold.kernels.gemm.tiles import most_row_tiles
from eightfold.kernels.gemm.weight import Weight
from eightfold.kernels.moe.op import GroupedProblem, as_grouped_linear

_L2_LINE_BYTES = 128
_X_BOX_COLUMNS = 64
_BAND_BYTES = 14 * 2**20  # of a weight; so much stays in L2 while x streams past it


def _launcher(problem: LinearProblem, device: Device, gated: bool, tiling: Tiling | None) -> Run:
    n = problem.n
    halves = 2 if gated else 1
    tiles = tiling or ranked(problem, device)[0]
    narrow_tokens = tiles.narrow_tokens(problem)
    types = "k16.f32.bf16.bf16" if problem.dtype == torch.bfloat16 else "k16.f32.f16.f16"
    narrow_macros = wgmma_macros(narrow_tokens, types, in_registers=True)
    row_tiles = cdiv(n, tiles.rows)
    bands = cdiv(problem.format.size(n, problem.k, problem.dtype), _BAND_BYTES)
    # L2 must keep the codes unless rows are whole cache lines: a line that spans two rows is read twice.
    reads_once = problem.rows <= tiles.tokens and problem.k // 2 % _L2_LINE_BYTES == 0
    kernel = CudaKernel(
        Path(__file__).with_name("sm90_w4a16.cu"),
        device,
        tiles.shared_memory(problem),
        overlaps=True,
        TOKENS=tiles.tokens,
        NARROW_TOKENS=narrow_tokens,
        CONSUMERS=tiles.consumers,
        PRODUCER_WARPS=tiles.producer_warps,
        STEP=tiles.step,
        STAGES=tiles.stages,
        SLOTS=tiles.slots(problem),
        SPLITS=tiles.splits,
        GATED=int(gated),
        READS_ONCE=int(reads_once),
        ALIGNED_SCALES=int(has_aligned_scales(problem)),
        HAS_BIAS=int(problem.bias),
        **problem_macros(problem),
        **wgmma_macros(tiles.tokens, types, in_registers=True),
        **{f"NARROW_{name}": value for name, value in narrow_macros.items()},
    )

    def launch(
        x: Tensor,
        weight: Weight,
        _scale: None,
        bias: Tensor | None,
        order: Tensor | None = None,
        starts: Tensor | None = None,
        row_weights: Tensor | None = None,
    ) -> Tensor:
        m, experts = rows_and_experts(x, weight.values, order)
        x = arrange_for_wgmma(x, order, tiles.step, device)
        out = x.new_empty((m, n // halves))
        blocks = most_row_tiles(m, experts, tiles.tokens) * row_tiles * tiles.splits
        if tiles.splits == 1:
            blocks = min(blocks, device.sm_count)
        kernel.launch(
            blocks,
            128 * tiles.consumers + 32 * tiles.producer_warps,
            tensor_map(weight.values.flatten(0, -2), (tiles.rows // halves, tiles.step // 2)),
            tensor_map(x, (min(m, narrow_tokens), _X_BOX_COLUMNS)),
            weight.scale,
            weight.zero_points,
            weight.global_scale,
            bias,
            order,
            starts,
            row_weights,
            out,
            m,
            n,
            problem.k,
            experts,
            cdiv(row_tiles, bands),
        )
        return out

    return launch


def build(problem: LinearProblem, device: Device, gated: bool = False, tiling: Tiling | None = None) -> Run:
    launch = _launcher(problem, device, gated, tiling)
    return as_grouped_linear(launch) if isinstance(problem, GroupedProblem) else as_linear(launch)
