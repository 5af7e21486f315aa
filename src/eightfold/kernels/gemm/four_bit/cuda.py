"""Launches `w4a16_gemm.cu`."""

from pathlib import Path

from torch import Tensor

from eightfold.dispatch import Device, Run
from eightfold.kernels.common.nvrtc import CudaKernel
from eightfold.kernels.common.occupancy import padding_to_own_an_sm
from eightfold.kernels.gemm.four_bit.cuda_tiles import choose_tiling
from eightfold.kernels.gemm.four_bit.macros import problem_macros
from eightfold.kernels.gemm.op import LinearProblem, as_linear, as_norm_linear, rows_and_experts
from eightfold.kernels.gemm.sm90.common import with_aligned_rows
from eightfold.kernels.gemm.tiles import most_row_tiles
from eightfold.kernels.gemm.weight import Weight
from eightfold.kernels.moe.op import GroupedProblem, as_grouped_linear


def _launcher(problem: LinearProblem, device: Device, gated: bool, fuses_norm: bool) -> Run:
    n = problem.n
    tiles = choose_tiling(problem, device)
    # Used by a launch with no more blocks than SMs. Two blocks on one SM would take twice as long.
    padding = padding_to_own_an_sm(tiles.shared_memory, device) if device.overlaps_launches else 0
    kernel = CudaKernel(
        Path(__file__).with_name("w4a16_gemm.cu"),
        device,
        tiles.shared_memory + padding,
        overlaps=device.overlaps_launches,
        K=problem.k,
        TOKENS=tiles.tokens,
        WARPS=tiles.warps,
        WARP_ROWS=tiles.rows.per_warp,
        ROW_WARPS=tiles.rows.warps,
        STAGES=tiles.stages,
        BLOCKS_PER_SM=tiles.blocks_per_sm,
        SHARED_BYTES=tiles.shared_memory,
        GATED=int(gated),
        NORM=int(fuses_norm),
        TURING=int(device.capability == 75),
        OVERLAP=int(device.overlaps_launches),
        **problem_macros(problem),
    )

    def launch(
        x: Tensor,
        weight: Weight,
        _scale: None,
        bias: Tensor | None,
        order: Tensor | None = None,
        starts: Tensor | None = None,
        row_weights: Tensor | None = None,
        norm: tuple[Tensor, Tensor, Tensor, float] | None = None,
    ) -> Tensor:
        """`norm` is (residual, RMSNorm weight, output tensor for the new residual, epsilon)."""
        m, experts = rows_and_experts(x, weight.values, order)
        out = x.new_empty((m, n // 2 if gated else n))
        residual, norm_weight, new_residual, eps = norm or (None, None, None, 0)
        token_tiles = most_row_tiles(m, experts, tiles.tokens)
        blocks = token_tiles * tiles.rows.tiles
        kernel.launch(
            blocks,
            32 * tiles.warps,
            with_aligned_rows(x.contiguous()),
            residual,
            norm_weight,
            weight.values,
            weight.scale,
            weight.zero_points,
            weight.global_scale,
            bias,
            order,
            starts,
            row_weights,
            new_residual,
            out,
            m,
            n,
            experts,
            m // len(x),
            tiles.rows.tiles,
            float(eps),
            unused_shared_memory=padding if blocks > device.sm_count else 0,
        )
        return out

    return launch


def build(problem: LinearProblem, device: Device, gated: bool = False, norm: bool = False) -> Run:
    launch = _launcher(problem, device, gated, norm)
    if isinstance(problem, GroupedProblem):
        return as_grouped_linear(launch)
    return as_norm_linear(launch) if norm else as_linear(launch)
