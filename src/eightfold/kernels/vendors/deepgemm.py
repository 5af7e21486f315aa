"""DeepGEMM's dense and grouped GEMMs on Hopper. Written from the source of version 2.8.1."""

import torch
from torch import Tensor

from eightfold.dispatch import Device, Run
from eightfold.dispatch.libraries import load
from eightfold.kernels.common.fp8 import Quantized, ScaleBlock, cdiv
from eightfold.kernels.gemm.op import LinearProblem, as_linear


def for_tma(x: Quantized) -> tuple[Tensor, Tensor]:
    """Contiguous codes, and column-major scales whose columns start at multiples of 16 bytes."""
    rows, groups = x.scale.shape
    columns = x.scale.new_empty((groups, rows + -rows % 4))
    return x.codes.contiguous(), columns.T[:rows].copy_(x.scale)


def build_linear(problem: LinearProblem, device: Device) -> Run:
    multiply = load("deep_gemm").fp8_gemm_nt

    def launch(x: Quantized, weight: Tensor, scale: Tensor, bias: None) -> Tensor:
        out = weight.new_empty((len(x.codes), problem.n), dtype=problem.dtype)
        multiply(for_tma(x), (weight.contiguous(), scale), out, disable_ue8m0_cast=True)
        return out

    return as_linear(launch)


def build_grouped(problem: LinearProblem, device: Device) -> Run:
    """DeepGEMM reads no list of rows. So x is gathered by expert, and the product is gathered back."""
    library = load("deep_gemm")

    def run(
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
        alignment = library.get_mk_alignment_for_contiguous_layout()
        expert_of_row, pair_of_row = _aligned_rows(order, starts, alignment)
        sources = pair_of_row.clamp(max=pairs - 1) // (pairs // len(x.codes))
        gathered = Quantized(x.codes.view(torch.uint8)[sources].view(weight.dtype), x.scale[sources])
        product = weight.new_empty((len(sources), problem.n), dtype=problem.dtype)
        library.m_grouped_fp8_gemm_nt_contiguous(
            for_tma(gathered), (weight, scale), product, expert_of_row, disable_ue8m0_cast=True
        )

        rows = torch.arange(len(product), device=order.device)
        row_of_pair = rows.new_zeros(pairs + 1).scatter_(0, pair_of_row, rows)
        out = product[row_of_pair[:pairs]]
        return out if row_weights is None else out.mul_(row_weights.view(-1, 1))

    return run


def _aligned_rows(order: Tensor, starts: Tensor, alignment: int) -> tuple[Tensor, Tensor]:
    """Each row's expert and pair, when every expert's rows start at a multiple of `alignment`.

    There are enough rows for the worst routing, so the host never reads `starts`.
    A padding row has expert -1, and pair `len(order)`.
    """
    pairs = len(order)
    counts = starts.diff()
    experts = len(counts)
    most_rows = pairs + min(experts, pairs) * (alignment - 1)
    rows = torch.arange(cdiv(most_rows, alignment) * alignment, device=order.device)
    padded_counts = counts + -counts % alignment
    ends = padded_counts.cumsum(0)
    expert = torch.searchsorted(ends, rows, right=True).clamp(max=experts - 1)
    offset = rows - (ends - padded_counts)[expert]
    is_padding = offset >= counts[expert]
    pair = order[(starts[expert] + offset).clamp(max=pairs - 1)].long()
    return expert.int().masked_fill_(is_padding, -1), pair.masked_fill_(is_padding, pairs)
