"""The experts' sum, the residual add and the norm in Triton: one program per token."""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from eightfold.dispatch import Device, Run
from eightfold.kernels import fp8
from eightfold.kernels.experts import CombineProblem
from eightfold.kernels.experts.portable import sum_of_experts
from eightfold.kernels.norm.portable import store_sum_and_norm
from eightfold.kernels.triton_binaries import for_any_tensor_size
from eightfold.kernels.triton_common import GROUP, RowOutput, overlapping, take_turn


@for_any_tensor_size
@triton.jit
def _combine_norm(
    Pairs: tl.tensor,
    Shared: tl.tensor,
    Residual: tl.tensor,
    Weight: tl.tensor,
    Sum: tl.tensor,
    Out: tl.tensor,
    Scale: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    GROUPS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, GROUPS)[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    weight = tl.load(Weight + column, mask=column < WIDTH, other=0.0)
    take_turn(OVERLAP)
    residual = tl.load(Residual + row * WIDTH + column, mask=column < WIDTH, other=0.0)
    x = sum_of_experts(Pairs, Shared, row, column, WIDTH, TOP_K)
    store_sum_and_norm(Sum, Out, Scale, row, column, x, residual, weight, eps, WIDTH)


def build(problem: CombineProblem, device: Device, quantized: bool = False) -> Run:
    groups = fp8.next_power_of_two(fp8.cdiv(problem.width, fp8.GROUP))
    warps = min(max(groups // 2, 1), 16)  # 16 bytes of each expert's row for a thread

    def run(
        pairs: Tensor, shared: Tensor | None, residual: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor | fp8.Quantized, Tensor]:
        total = torch.empty_like(residual)
        out = RowOutput.like(residual, problem.width, quantized, device)
        _combine_norm[(len(pairs),)](
            *(pairs, shared, residual, weight, total, out.values, out.scale, eps),
            *(problem.width, problem.top_k, groups),
            num_warps=warps,
            **overlapping(device),
        )
        return out.result, total

    return run


build_quantizing = partial(build, quantized=True)
