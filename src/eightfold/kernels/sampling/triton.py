"""Argmax in Triton. One SM takes long over a whole vocabulary, so few rows are split among many programs."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from eightfold.dispatch import Device, Run
from eightfold.kernels.common.arrivals import arrival_counters
from eightfold.kernels.common.fp8 import cdiv, next_power_of_two
from eightfold.kernels.common.triton import arrived_last, for_any_tensor_size, overlapping, pdl_wait
from eightfold.kernels.sampling.op import ArgmaxProblem

_COLUMNS = 4096
_PROGRAMS_PER_SM = 4


@triton.jit
def _first_best(values: tl.tensor, places: tl.tensor) -> tl.tuple:
    best = tl.max(values, axis=0)
    return best, tl.min(tl.where(values == best, places, 0x7FFFFFFF), axis=0)


@for_any_tensor_size
@triton.jit
def _argmax(
    Logits: tl.tensor,
    Tokens: tl.tensor,
    Bests: tl.tensor,
    Places: tl.tensor,
    Arrivals: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    pdl_wait(OVERLAP)
    row, split, splits = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    bests, starts = tl.full((COLUMNS,), -float("inf"), tl.float32), tl.zeros((COLUMNS,), tl.int32)
    for start in range(split * COLUMNS, WIDTH, splits * COLUMNS):
        column = tl.multiple_of(start, COLUMNS) + tl.arange(0, COLUMNS)
        values = tl.load(Logits + row * WIDTH + column, mask=column < WIDTH, other=-float("inf"))
        values = values.to(tl.float32)
        values = tl.where(values == values, values, float("inf"))  # a NaN spoils its row as infinity does
        bests, starts = tl.maximum(values, bests), tl.where(values > bests, start, starts)
    best, place = _first_best(bests, starts + tl.arange(0, COLUMNS))

    if splits > 1:
        tl.store(Bests + row * splits + split, best)
        tl.store(Places + row * splits + split, place)
        if not arrived_last(Arrivals + row, splits):
            return
        parts = row * splits + tl.minimum(tl.arange(0, MOST_SPLITS), splits - 1)
        best, place = _first_best(
            tl.load(Bests + parts, cache_modifier=".cg"), tl.load(Places + parts, cache_modifier=".cg")
        )
    tl.store(Tokens + row, tl.where(tl.abs(best) < float("inf"), place, -1))


def build(problem: ArgmaxProblem, device: Device) -> Run:
    columns = min(_COLUMNS, next_power_of_two(problem.width))
    most_splits = cdiv(problem.width, columns)
    shape = problem.width, columns, next_power_of_two(most_splits)

    def run(logits: Tensor) -> Tensor:
        rows = len(logits)
        splits = min(cdiv(_PROGRAMS_PER_SM * device.sm_count, rows), most_splits)
        tokens = logits.new_empty(rows, dtype=torch.int32)
        parts = (logits.new_empty((rows, splits), dtype=dtype) for dtype in (torch.float32, torch.int32))
        _argmax[rows, splits](
            logits,
            tokens,
            *parts,
            arrival_counters(logits.device),
            *shape,
            num_warps=8,
            **overlapping(device),
        )
        return tokens

    return run
