"""Argmax in Triton. One SM scans a vocabulary slowly, so in a small batch several programs share a row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from eightfold.dispatch import Device, Run
from eightfold.kernels.common.arrivals import arrival_counters
from eightfold.kernels.common.fp8 import cdiv, next_power_of_two
from eightfold.kernels.common.triton import arrived_last, for_any_tensor_size, overlapping, pdl_wait
from eightfold.kernels.sampling.op import LogitsProblem

_COLUMNS = 4096
_PROGRAMS_PER_SM = 4
LOWEST = tl.constexpr(torch.finfo(torch.float32).min)


@triton.jit
def finished_last(Counter: tl.tensor, splits: tl.tensor) -> tl.tensor:
    """`arrived_last`, but with no counter if one program has the row, so rows may outnumber counters."""
    last = splits == 1
    if last:
        tl.debug_barrier()
    else:
        last = arrived_last(Counter, splits)
    return last


@triton.jit
def first_best(values: tl.tensor, indices: tl.tensor) -> tl.tuple:
    best = tl.max(values, axis=0)
    return best, tl.min(tl.where(values == best, indices, 0x7FFFFFFF), axis=0)


@for_any_tensor_size
@triton.jit
def _argmax(
    Logits: tl.tensor,
    Tokens: tl.tensor,
    Bests: tl.tensor,
    Indices: tl.tensor,
    Arrivals: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    pdl_wait(OVERLAP)
    row = tl.program_id(0).to(tl.int64)
    split = tl.program_id(1)
    splits = tl.num_programs(1)
    bests = tl.full((COLUMNS,), -float("inf"), tl.float32)
    starts = tl.zeros((COLUMNS,), tl.int32)
    for start in range(split * COLUMNS, WIDTH, splits * COLUMNS):
        column = tl.multiple_of(start, COLUMNS) + tl.arange(0, COLUMNS)
        values = tl.load(Logits + row * WIDTH + column, mask=column < WIDTH, other=-float("inf"))
        values = values.to(tl.float32)
        values = tl.where(values == values, values, float("inf"))  # a NaN invalidates its row, like infinity
        new_bests = tl.maximum(values, bests)
        starts = tl.where(values > bests, start, starts)
        bests = new_bests
    best, index = first_best(bests, starts + tl.arange(0, COLUMNS))

    if splits > 1:
        tl.store(Bests + row * splits + split, best)
        tl.store(Indices + row * splits + split, index)
        if not arrived_last(Arrivals + row, splits):
            return
        parts = row * splits + tl.minimum(tl.arange(0, MAX_SPLITS), splits - 1)
        best, index = first_best(
            tl.load(Bests + parts, cache_modifier=".cg"), tl.load(Indices + parts, cache_modifier=".cg")
        )
    tl.store(Tokens + row, tl.where(tl.abs(best) < float("inf"), index, -1))


def build(problem: LogitsProblem, device: Device) -> Run:
    columns = min(_COLUMNS, next_power_of_two(problem.width))
    max_splits = cdiv(problem.width, columns)
    shape = {"WIDTH": problem.width, "COLUMNS": columns, "MAX_SPLITS": next_power_of_two(max_splits)}

    def run(logits: Tensor) -> Tensor:
        rows = len(logits)
        splits = min(cdiv(_PROGRAMS_PER_SM * device.sm_count, rows), max_splits)
        tokens = logits.new_empty(rows, dtype=torch.int32)
        bests = logits.new_empty((rows, splits), dtype=torch.float32)
        indices = logits.new_empty((rows, splits), dtype=torch.int32)
        _argmax[rows, splits](
            logits,
            tokens,
            bests,
            indices,
            arrival_counters(logits.device),
            **shape,
            num_warps=8,
            **overlapping(device),
        )
        return tokens

    return run
