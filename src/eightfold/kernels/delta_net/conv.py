"""Gated DeltaNet's convolution in Triton.

In a mixed step, one kernel convolves all rows as if they were one sequence. A second then redoes each
sequence's first rows from its history, and saves the new history. In other steps the second does it all.
"""

import triton
import triton.language as tl
from torch import Tensor

from eightfold.dispatch import Device, Run
from eightfold.kernels.common.fp8 import cdiv, next_power_of_two
from eightfold.kernels.common.triton import for_any_tensor_size, overlapping, pdl_wait
from eightfold.kernels.delta_net.op import DeltaProblem
from eightfold.kernels.delta_net.state import StateBatch

_COLUMNS = 1024  # 16 bytes for each thread of four warps, so that the weight and every tile share one layout
_TILE_ROWS = 4
_ROWS_PER_PROGRAM = 16


@for_any_tensor_size
@triton.jit(do_not_specialize=["rows"])
def _conv_all_rows(
    X: tl.tensor,
    Weight: tl.tensor,
    Out: tl.tensor,
    rows: int,
    X_WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    pdl_wait(OVERLAP)
    COLUMN_TILES: tl.constexpr = (CHANNELS + COLUMNS - 1) // COLUMNS
    first_row = tl.program_id(0) // COLUMN_TILES * ROWS
    channel = tl.program_id(0) % COLUMN_TILES * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_channel = channel < CHANNELS
    for first in range(0, ROWS, TOKENS):
        row = (first_row + first + tl.arange(0, TOKENS)[:, None]).to(tl.int64)
        live = (row < rows) & is_channel
        total = tl.zeros((TOKENS, COLUMNS), tl.float32)
        for tap in tl.static_range(SIZE):
            earlier = row - (SIZE - 1 - tap)
            x = tl.load(X + earlier * X_WIDTH + channel, mask=live & (earlier >= 0), other=0.0)
            weight = tl.load(Weight + tap * CHANNELS + channel, mask=is_channel, other=0.0)
            total += x.to(tl.float32) * weight.to(tl.float32)
        tl.store(Out + row * CHANNELS + channel, total * tl.sigmoid(total), mask=live)


@triton.jit
def _conv_inputs(
    X: tl.tensor,
    History: tl.tensor,
    has_history: tl.tensor,
    token: tl.tensor,
    live: tl.tensor,
    X_WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:
    """The inputs at `token`, counted from the sequence's first row in this step. Below 0 is history."""
    new = tl.load(X + token.to(tl.int64) * X_WIDTH, mask=live & (token >= 0), other=0.0)
    old = tl.load(History + (token + SIZE - 1) * CHANNELS, mask=live & (token < 0) & has_history, other=0.0)
    return tl.where(token >= 0, new.to(tl.float32), old.to(tl.float32))


@for_any_tensor_size
@triton.jit
def _conv_sequences(
    X: tl.tensor,
    Weight: tl.tensor,
    History: tl.tensor,
    Out: tl.tensor,
    QueryStart: tl.tensor,
    Sources: tl.tensor,
    Targets: tl.tensor,
    X_WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    SIZE: tl.constexpr,
    HISTORY_ROWS: tl.constexpr,
    FIRST_TILE_ONLY: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Each program handles some channels of one sequence."""
    pdl_wait(OVERLAP)
    sequence = tl.program_id(0)
    first_row = tl.load(QueryStart + sequence)
    count = tl.load(QueryStart + sequence + 1) - first_row
    if count == 0:
        return

    source = tl.load(Sources + sequence).to(tl.int64)
    target = tl.load(Targets + sequence).to(tl.int64)
    channel = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_channel = channel < CHANNELS
    Inputs = X + first_row.to(tl.int64) * X_WIDTH + channel
    Source = History + source * ((SIZE - 1) * CHANNELS) + channel
    for first in range(0, TOKENS if FIRST_TILE_ONLY else count, TOKENS):
        token = first + tl.arange(0, TOKENS)[:, None]
        live = (token < count) & is_channel
        total = tl.zeros((TOKENS, COLUMNS), tl.float32)
        for tap in tl.static_range(SIZE):
            earlier = token - (SIZE - 1 - tap)
            x = _conv_inputs(Inputs, Source, source >= 0, earlier, live, X_WIDTH, CHANNELS, SIZE)
            total += x * tl.load(Weight + tap * CHANNELS + channel, mask=is_channel, other=0.0).to(tl.float32)
        row = (first_row + token).to(tl.int64)
        tl.store(Out + row * CHANNELS + channel, total * tl.sigmoid(total), mask=live)

    if target >= 0:
        age = tl.arange(0, HISTORY_ROWS)[:, None]
        kept = (age < SIZE - 1) & is_channel
        last_tokens = count - (SIZE - 1) + age
        last = _conv_inputs(Inputs, Source, source >= 0, last_tokens, kept, X_WIDTH, CHANNELS, SIZE)
        tl.debug_barrier()  # the target may be the source, which other threads still read
        tl.store(History + (target * (SIZE - 1) + age) * CHANNELS + channel, last, mask=kept)


def build(problem: DeltaProblem, device: Device) -> Run:
    channels = problem.channels
    column_tiles = cdiv(channels, _COLUMNS)
    history_rows = next_power_of_two(problem.conv_size - 1)
    is_mixed = problem.phase == "mixed"
    shared = {
        "CHANNELS": channels,
        "SIZE": problem.conv_size,
        "COLUMNS": _COLUMNS,
        "num_stages": 1,
        **overlapping(device),
    }

    def run(x: Tensor, weight: Tensor, history: Tensor, batch: StateBatch) -> Tensor:
        rows, x_width = x.shape
        out = x.new_empty((rows, channels))
        if is_mixed:
            _conv_all_rows[(cdiv(rows, _ROWS_PER_PROGRAM) * column_tiles,)](
                x, weight, out, rows, X_WIDTH=x_width, ROWS=_ROWS_PER_PROGRAM, TOKENS=_TILE_ROWS, **shared
            )
        _conv_sequences[len(batch.sources), column_tiles](
            x,
            weight,
            history,
            out,
            *batch,
            X_WIDTH=x_width,
            HISTORY_ROWS=history_rows,
            FIRST_TILE_ONLY=is_mixed,
            TOKENS=1 if problem.phase == "decode" else history_rows,
            **shared,
        )
        return out

    return run
