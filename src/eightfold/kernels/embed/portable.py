"""The embedding lookup in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from eightfold.dispatch import Device, Run
from eightfold.kernels.embed import EmbedProblem, TokenIds
from eightfold.kernels.fp8 import cdiv
from eightfold.kernels.triton_binaries import for_any_tensor_size
from eightfold.kernels.triton_common import overlapping, take_turn

_COLUMNS = 2048


@for_any_tensor_size
@triton.jit
def _embed(
    Table: tl.tensor,
    Pool: tl.tensor,
    Places: tl.tensor,
    Out: tl.tensor,
    Residual: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    take_turn(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    row = tl.load(Pool + tl.load(Places + token)).to(tl.int64)
    values = tl.load(Table + row * WIDTH + column, mask=column < WIDTH)
    tl.store(Out + token * WIDTH + column, values, mask=column < WIDTH)
    tl.store(Residual + token * WIDTH + column, tl.zeros_like(values), mask=column < WIDTH)


def build(problem: EmbedProblem, device: Device) -> Run:
    def run(table: Tensor, ids: TokenIds) -> tuple[Tensor, Tensor]:
        out, residual = (table.new_empty((len(ids.places), problem.width)) for _ in range(2))
        _embed[len(out), cdiv(problem.width, _COLUMNS)](
            table, *ids, out, residual, problem.width, _COLUMNS, **overlapping(device)
        )
        return out, residual

    return run
