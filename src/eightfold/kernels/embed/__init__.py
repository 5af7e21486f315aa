"""The start of a step: each token's row of the embedding table, and a residual of zeros."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from eightfold.dispatch import Draw, Kernel, Op, Problem, build_from
from eightfold.kernels.common import triton_objections

_TRIAL_ROWS = 300


class TokenIds(NamedTuple):
    """Token t is `pool[places[t]]`, so that the host can name a token that only the device knows yet."""

    pool: Tensor  # int32
    places: Tensor  # int32 [M]


@dataclass(frozen=True, kw_only=True)
class EmbedProblem(Problem):
    width: int

    def describe(self) -> str:
        return f"width {self.width}"


def embed(table: Tensor, ids: TokenIds) -> tuple[Tensor, Tensor]:
    """`table` is contiguous."""
    x = table.index_select(0, ids.pool.index_select(0, ids.places))
    return x, torch.zeros_like(x)


def make_inputs(problem: EmbedProblem, tokens: int, _: bool, draw: Draw) -> tuple[Any, ...]:
    pool = draw.uniform(0, _TRIAL_ROWS - 1, 2 * tokens).int()
    table = draw.normal(_TRIAL_ROWS, problem.width).to(problem.dtype)
    return table, TokenIds(pool, draw.permutation(2 * tokens)[:tokens])


EMBED = Op(
    name="embed",
    reference=embed,
    make_inputs=make_inputs,
    tolerance=lambda *_: 0,
    kernels=(Kernel("triton", triton_objections, build_from(f"{__name__}.portable")),),
)
