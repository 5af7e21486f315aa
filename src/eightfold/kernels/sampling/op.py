"""The greedy choice of a token from each row of logits, and what all ops on logits share."""

from dataclasses import dataclass

import torch
from torch import Tensor

from eightfold.dispatch import Draw, Kernel, Op, Problem, build_from
from eightfold.kernels.common.contracts import triton_objections

_BLOCK_LOGITS = 2**22


@dataclass(frozen=True, kw_only=True)
class LogitsProblem(Problem):
    width: int

    def describe(self) -> str:
        return f"width {self.width}"


def row_blocks(logits: Tensor) -> list[slice]:
    """A reference takes a few rows at a time, so that its many temporary tensors stay small."""
    rows = max(_BLOCK_LOGITS // logits.shape[1], 1)
    return [slice(start, start + rows) for start in range(0, len(logits), rows)]


def argmax(logits: Tensor) -> Tensor:
    """The int32 index of each contiguous row's first maximum. -1 if that is infinite or the row has a NaN."""
    best, tokens = logits.max(dim=1)
    return torch.where(best.isfinite(), tokens, -1).int()


def make_inputs(problem: LogitsProblem, tokens: int, _: bool, draw: Draw) -> tuple[Tensor]:
    """Rounding makes many ties. All logits are negative, which exposes a kernel that pads with zeros."""
    logits = draw.normal(tokens, problem.width).mul_(2).round_().sub_(20).to(problem.dtype)
    logits[1::5, -1] = -1
    logits[2::7, problem.width // 3] = torch.nan
    logits[3::11, problem.width // 2] = torch.inf
    return (logits,)


ARGMAX = Op(
    name="argmax",
    reference=argmax,
    make_inputs=make_inputs,
    tolerance=lambda *_: 0,
    kernels=(Kernel("triton", triton_objections, build_from("eightfold.kernels.sampling.triton")),),
)
