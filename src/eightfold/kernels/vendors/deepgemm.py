"""DeepGEMM's dense and grouped GEMMs on Hopper. Written from the source of version 2.8.1."""

import torch
from torch import Tensor

from eightfold.dispatch import Device, Run
from eightfold.dispatch.libraries import load
from eightfold.kernels.common.fp8 import Quantized, ScaleBlock
from eightfold.kernels.gemm.op import LinearProblem
from eightfold.kernels.moe.op import GroupedProblem
from eightfold.kernels.vendors.row_counts import (
    EXPERT_ALIGNMENT,
    RowCount,
    at_row_counts,
    cut,
    dense_gemm,
    for_tma,
    grouped_row_counts,
    most_grouped_rows,
    padded_pieces,
)


def build_linear(problem: LinearProblem, device: Device, tiling: RowCount | None = None) -> Run:
    multiply = load("deep_gemm").fp8_gemm_nt

    def launch(x: Quantized, weight: Tensor, scale: Tensor, out: Tensor) -> None:
        multiply(for_tma(x), (weight, scale), out, disable_ue8m0_cast=True)

    return dense_gemm(launch, problem, device, tiling)


def build_grouped(problem: GroupedProblem, device: Device, tiling: RowCount | None = None) -> Run:
    """DeepGEMM reads no list of rows. So x is gathered by expert, and the product is gathered back."""
    launch = load("deep_gemm").m_grouped_fp8_gemm_nt_contiguous

    def multiply(
        row_counts: list[RowCount],
        x: Quantized,
        weight: Tensor,
        scale: Tensor,
        block: ScaleBlock,
        order: Tensor,
        starts: Tensor,
        row_weights: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        pairs = len(order)
        # There are enough rows for the worst routing, so the host never reads `starts`.
        pieces = cut(most_grouped_rows(pairs, len(weight)), row_counts)
        rows = torch.arange(pieces[-1].stop, device=order.device)
        expert_of_row, pair_of_row = _aligned_rows(rows, order, starts)
        pairs_per_row_of_x = pairs // len(x.codes)
        sources = pair_of_row.clamp(max=pairs - 1) // pairs_per_row_of_x
        gathered = Quantized(x.codes.view(torch.uint8)[sources].view(weight.dtype), x.scale[sources])
        product = weight.new_empty((len(rows), problem.n), dtype=problem.dtype)
        for piece, part in padded_pieces(gathered, pieces):
            experts = expert_of_row[piece]
            launch(for_tma(part), (weight, scale), product[piece], experts, disable_ue8m0_cast=True)

        row_of_pair = rows.new_zeros(pairs + 1).scatter_(0, pair_of_row, rows)
        out = product[row_of_pair[:pairs]]
        return out if row_weights is None else out.mul_(row_weights.view(-1, 1))

    return at_row_counts(multiply, [tiling] if tiling else grouped_row_counts(problem, device))


def _aligned_rows(rows: Tensor, order: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's expert and pair, when every expert's rows start at a multiple of `EXPERT_ALIGNMENT`.

    A padding row has expert -1, and pair `len(order)`.
    """
    pairs = len(order)
    counts = starts.diff()
    experts = len(counts)
    padded_counts = (counts + EXPERT_ALIGNMENT - 1) // EXPERT_ALIGNMENT * EXPERT_ALIGNMENT
    ends = padded_counts.cumsum(0)
    expert = torch.searchsorted(ends, rows, right=True).clamp(max=experts - 1)
    offset = rows - (ends - padded_counts)[expert]
    is_padding = offset >= counts[expert]
    pair = order[(starts[expert] + offset).clamp(max=pairs - 1)].long()
    return expert.int().masked_fill_(is_padding, -1), pair.masked_fill_(is_padding, pairs)
