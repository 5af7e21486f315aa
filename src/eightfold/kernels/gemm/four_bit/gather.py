"""Puts x's columns in the order of a weight whose columns were sorted by group (GPTQ's activation order)."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from eightfold.dispatch import Draw, Kernel, Op, Problem, build_from
from eightfold.kernels.common.contracts import triton_objections

_PERMUTE = "eightfold.kernels.gemm.four_bit.permute"
_TRIAL_EXPERTS = 5


@dataclass(frozen=True, kw_only=True)
class GatherProblem(Problem):
    width: int  # of x
    k: int  # of the weight, which padding may have widened
    top_k: int = 0  # of an MoE layer, where each expert has an order of its own
    x_per_token: bool = False  # as in a grouped GEMM

    def describe(self) -> str:
        return f"{self.k} of width {self.width}" + (", by expert" if self.top_k else "")


def gather_columns(x: Tensor, columns: Tensor, experts: Tensor | None) -> Tensor:
    """`columns` is int32 [orders, K]: the columns of contiguous `x` to take, with -1 for a zero.

    Without `experts` there is one order. With int32 [M, top_k] `experts`, the result has a row for each
    (token, expert) pair, in that expert's order. `x` then has a row for each pair, or one for each token.
    """
    if experts is not None:
        x = x.repeat_interleave(experts.numel() // len(x), dim=0)
        columns = columns[experts.flatten()]
    columns = columns.expand(len(x), -1)
    return x.gather(1, columns.clamp(min=0).long()).masked_fill_(columns < 0, 0)


def _inputs(problem: GatherProblem, tokens: int, _: bool, draw: Draw) -> tuple[Any, ...]:
    orders = _TRIAL_EXPERTS if problem.top_k else 1
    columns = torch.stack([draw.permutation(problem.k) for _ in range(orders)])
    columns = columns.masked_fill_(columns >= problem.width, -1)
    if not problem.top_k:
        return draw.activations(tokens, problem.width, problem.dtype), columns, None
    rows = tokens if problem.x_per_token else tokens * problem.top_k
    experts = draw.uniform(0, orders - 0.1, tokens, problem.top_k).int()
    return draw.activations(rows, problem.width, problem.dtype), columns, experts


GATHER_COLUMNS = Op(
    name="gather_columns",
    reference=gather_columns,
    make_inputs=_inputs,
    tolerance=lambda problem, takes_fp8: 0,
    kernels=(Kernel("triton", triton_objections, build_from(_PERMUTE, "build_gather")),),
)
