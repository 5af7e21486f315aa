"""Gated DeltaNet in Triton: the convolution, and two kernels for the delta rule.

The recurrent kernel takes sequences with one token, and the chunked kernel takes the rest. Each column of a
head's state depends on no other, so a program owns a few columns and keeps them in registers. Grids depend on
the padded batch alone; rows and pages are read on the device.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from eightfold.dispatch import Device, Run
from eightfold.kernels.common.fp8 import cdiv, next_power_of_two
from eightfold.kernels.common.triton import for_any_tensor_size, overlapping, pdl_wait
from eightfold.kernels.delta_net.op import L2_EPS, Decay, DeltaProblem
from eightfold.kernels.delta_net.state import StateBatch

_L2_EPS = tl.constexpr(L2_EPS)
_CONV_CHANNELS = 256  # for each program
_CONV_TOKENS_PER_SPLIT = 256
_CONV_MAX_SPLITS = 8
_CHUNK_TOKENS = 16  # with 32, keys of 128 spill registers even on Hopper
# A padded step lists hundreds of sequences, and few of them are prefills. So the chunked kernel has programs
# for only this many, and each goes through several.
_CHUNKED_SEQUENCES = 8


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
def _conv(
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
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Each program handles some channels of one sequence. The splits take its tiles of TOKENS in turn.

    Only the first tile reads the history, so the first split may overwrite it.
    """
    pdl_wait(OVERLAP)
    sequence = tl.program_id(0)
    split = tl.program_id(2)
    first_row = tl.load(QueryStart + sequence)
    count = tl.load(QueryStart + sequence + 1) - first_row
    if split * TOKENS >= count:
        return

    source = tl.load(Sources + sequence).to(tl.int64)
    target = tl.load(Targets + sequence).to(tl.int64)
    channel = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    is_channel = channel < CHANNELS
    Inputs = X + first_row.to(tl.int64) * X_WIDTH + channel
    Source = History + source * ((SIZE - 1) * CHANNELS) + channel
    for first in range(split * TOKENS, count, tl.num_programs(2) * TOKENS):
        token = first + tl.arange(0, TOKENS)[:, None]
        live = (token < count) & is_channel
        total = tl.zeros((TOKENS, COLUMNS), tl.float32)
        for tap in tl.static_range(SIZE):
            x = _conv_inputs(
                Inputs, Source, source >= 0, token - (SIZE - 1 - tap), live, X_WIDTH, CHANNELS, SIZE
            )
            total += x * tl.load(Weight + tap * CHANNELS + channel, mask=is_channel, other=0.0).to(tl.float32)
        row = (first_row + token).to(tl.int64)
        tl.store(Out + row * CHANNELS + channel, total * tl.sigmoid(total), mask=live)

    if (split == 0) & (target >= 0):
        age = tl.arange(0, HISTORY_ROWS)[:, None]
        kept = (age < SIZE - 1) & is_channel
        last = _conv_inputs(
            Inputs, Source, source >= 0, count - (SIZE - 1) + age, kept, X_WIDTH, CHANNELS, SIZE
        )
        tl.debug_barrier()  # the target may be the source, which other threads still read
        tl.store(History + (target * (SIZE - 1) + age) * CHANNELS + channel, last, mask=kept)


def build_conv(problem: DeltaProblem, device: Device) -> Run:
    channels = problem.channels
    history_rows = next_power_of_two(problem.conv_size - 1)

    def run(x: Tensor, weight: Tensor, history: Tensor, batch: StateBatch) -> Tensor:
        out = x.new_empty((len(x), channels))
        splits = 1 if problem.decode_only else min(cdiv(len(x), _CONV_TOKENS_PER_SPLIT), _CONV_MAX_SPLITS)
        _conv[len(batch.sources), cdiv(channels, _CONV_CHANNELS), splits](
            x,
            weight,
            history,
            out,
            *batch,
            X_WIDTH=x.shape[1],
            CHANNELS=channels,
            SIZE=problem.conv_size,
            HISTORY_ROWS=history_rows,
            TOKENS=1 if problem.decode_only else max(history_rows, 16),
            COLUMNS=_CONV_CHANNELS,
            num_stages=1,
            **overlapping(device),
        )
        return out

    return run


@triton.jit
def _load_tokens(
    QKV: tl.tensor,
    BA: tl.tensor,
    Rate: tl.tensor,
    Bias: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    head: tl.tensor,
    column: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEY_DIMS: tl.constexpr,
) -> tl.tuple:
    """One head's q, k and some columns of v, as rows, and each token's strength and log of decay.

    All are float32, and zero where not `live`. Such a token leaves the state as it is.
    """
    KEY_WIDTH: tl.constexpr = KEY_HEADS * KEY_SIZE
    Row = QKV + row[:, None] * (2 * KEY_WIDTH + HEADS * VALUE_SIZE)
    dim = tl.arange(0, KEY_DIMS)[None, :]
    Q = Row + head // (HEADS // KEY_HEADS) * KEY_SIZE + dim
    is_key = live[:, None] & (dim < KEY_SIZE)
    q = tl.load(Q, mask=is_key, other=0.0).to(tl.float32)
    k = tl.load(Q + KEY_WIDTH, mask=is_key, other=0.0).to(tl.float32)
    q *= tl.rsqrt((tl.sum(q * q, axis=1) + _L2_EPS) * KEY_SIZE)[:, None]
    k *= tl.rsqrt(tl.sum(k * k, axis=1) + _L2_EPS)[:, None]
    V = Row + 2 * KEY_WIDTH + head * VALUE_SIZE + column[None, :]
    v = tl.load(V, mask=live[:, None] & (column < VALUE_SIZE)[None, :], other=0.0).to(tl.float32)

    B = BA + row * (2 * HEADS) + head
    b = tl.load(B, mask=live, other=0.0).to(tl.float32)
    a = tl.load(B + HEADS, mask=live, other=0.0).to(tl.float32) + tl.load(Bias + head)
    # Softplus. For a small x, log(1 + x) would lose most of its digits.
    x = tl.exp(-tl.abs(a))
    softplus = tl.maximum(a, 0.0) + tl.where(x < 0.01, x * (1 - x * (0.5 - x / 3)), tl.log(1 + x))
    return q, k, v, tl.where(live, tl.sigmoid(b), 0.0), tl.where(live, -tl.load(Rate + head) * softplus, 0.0)


@triton.jit
def _state_tile(
    Matrices: tl.tensor,
    page: tl.tensor,
    head: tl.tensor,
    column: tl.tensor,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEY_DIMS: tl.constexpr,
) -> tl.tuple:
    """Pointers to some columns of one head's state, and their mask, which is empty for the null page."""
    dim = tl.arange(0, KEY_DIMS)[:, None]
    Head = Matrices + (page.to(tl.int64) * HEADS + head) * (KEY_SIZE * VALUE_SIZE)
    mask = (dim < KEY_SIZE) & (column < VALUE_SIZE)[None, :] & (page >= 0)
    return Head + dim * VALUE_SIZE + column[None, :], mask


@for_any_tensor_size
@triton.jit
def _recurrent(
    QKV: tl.tensor,
    BA: tl.tensor,
    Rate: tl.tensor,
    Bias: tl.tensor,
    Matrices: tl.tensor,
    Out: tl.tensor,
    QueryStart: tl.tensor,
    Sources: tl.tensor,
    Targets: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEY_DIMS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Each program handles COLUMNS of one head's state, for a sequence with one token."""
    pdl_wait(OVERLAP)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    head = tl.program_id(1)
    sequence = tl.program_id(2)
    first_row = tl.load(QueryStart + sequence)
    if tl.load(QueryStart + sequence + 1) - first_row != 1:
        return

    source = tl.load(Sources + sequence)
    Source, readable = _state_tile(Matrices, source, head, column, HEADS, KEY_SIZE, VALUE_SIZE, KEY_DIMS)
    state = tl.load(Source, mask=readable, other=0.0)
    row = first_row.to(tl.int64) + tl.arange(0, 1)
    q, k, v, strength, log_decay = _load_tokens(
        QKV, BA, Rate, Bias, row, row >= 0, head, column, KEY_HEADS, HEADS, KEY_SIZE, VALUE_SIZE, KEY_DIMS
    )
    k = tl.trans(k)
    state *= tl.exp(log_decay)[:, None]
    state += k * (strength[:, None] * (v - tl.sum(k * state, axis=0)[None, :]))
    out = tl.sum(tl.trans(q) * state, axis=0)
    tl.store(
        Out + (first_row.to(tl.int64) * HEADS + head) * VALUE_SIZE + column, out, mask=column < VALUE_SIZE
    )
    target = tl.load(Targets + sequence)
    Target, writable = _state_tile(Matrices, target, head, column, HEADS, KEY_SIZE, VALUE_SIZE, KEY_DIMS)
    tl.store(Target, state, mask=writable)


@triton.jit
def _invert(lower: tl.tensor, LEVELS: tl.constexpr, PRECISION: tl.constexpr) -> tl.tensor:
    """The inverse of I + `lower`, which is strictly lower triangular and has 2^LEVELS rows.

    Each level joins neighbouring diagonal blocks whose inverses are known. Summing the powers of `lower`
    would take as many dots, but they grow and cancel when keys are alike.
    """
    i = tl.arange(0, lower.shape[0])[:, None]
    j = tl.arange(0, lower.shape[0])[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -lower, 0.0))
    for level in tl.static_range(1, LEVELS):
        between = tl.where((i ^ j) >> level == 1, lower, 0.0)
        right = tl.dot(between, inverse, input_precision=PRECISION)
        inverse -= tl.dot(inverse, right, input_precision=PRECISION)
    return inverse


@triton.jit
def _advance_chunk(
    state: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    strength: tl.tensor,
    log_decay: tl.tensor,
    LEVELS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tuple:
    """The outputs of a chunk of tokens, and the state after it.

    Token i adds k[i]' u[i] to the state. Its update u[i] depends linearly on the chunk's earlier updates, so
    one triangular system gives them all.
    """
    i = tl.arange(0, q.shape[0])[:, None]
    j = tl.arange(0, q.shape[0])[None, :]
    # Each span of decays is summed on its own, since a difference of two running sums would cancel.
    after = tl.where(i > j, log_decay[:, None], 0.0)
    between = tl.where(i >= j, tl.exp(tl.cumsum(after, axis=0)), 0.0)  # from token j to token i
    from_start = tl.exp(tl.sum(tl.where(i >= j, log_decay[None, :], 0.0), axis=1))[:, None]
    to_end = tl.exp(tl.sum(after, axis=0))[:, None]

    overlaps = tl.dot(k, tl.trans(k), input_precision=PRECISION)
    inverse = _invert(tl.where(i > j, strength[:, None] * between * overlaps, 0.0), LEVELS, PRECISION)
    recalled = from_start * tl.dot(k, state, input_precision=PRECISION)
    updates = tl.dot(inverse, strength[:, None] * (v - recalled), input_precision=PRECISION)

    scores = between * tl.dot(q, tl.trans(k), input_precision=PRECISION)
    out = from_start * tl.dot(q, state, input_precision=PRECISION)
    out = tl.dot(scores, updates, out, input_precision=PRECISION)
    state *= tl.exp(tl.sum(log_decay, axis=0))
    return out, tl.dot(tl.trans(k), to_end * updates, state, input_precision=PRECISION)


@for_any_tensor_size
@triton.jit(do_not_specialize=["sequences"])
def _chunked(
    QKV: tl.tensor,
    BA: tl.tensor,
    Rate: tl.tensor,
    Bias: tl.tensor,
    Matrices: tl.tensor,
    Out: tl.tensor,
    QueryStart: tl.tensor,
    Sources: tl.tensor,
    Targets: tl.tensor,
    sequences: int,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEY_DIMS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TOKENS: tl.constexpr,
    LEVELS: tl.constexpr,
    PRECISION: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Each program takes COLUMNS of one head's state through a sequence, in chunks of TOKENS = 2^LEVELS."""
    pdl_wait(OVERLAP)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    head = tl.program_id(1)
    for sequence in range(tl.program_id(2), sequences, tl.num_programs(2)):
        start = tl.load(QueryStart + sequence)
        stop = tl.load(QueryStart + sequence + 1)
        if stop - start > 1:
            source = tl.load(Sources + sequence)
            Source, readable = _state_tile(
                Matrices, source, head, column, HEADS, KEY_SIZE, VALUE_SIZE, KEY_DIMS
            )
            state = tl.load(Source, mask=readable, other=0.0)
            for first in range(start, stop, TOKENS):
                row = (first + tl.arange(0, TOKENS)).to(tl.int64)
                live = row < stop
                q, k, v, strength, log_decay = _load_tokens(
                    QKV,
                    BA,
                    Rate,
                    Bias,
                    row,
                    live,
                    head,
                    column,
                    KEY_HEADS,
                    HEADS,
                    KEY_SIZE,
                    VALUE_SIZE,
                    KEY_DIMS,
                )
                out, state = _advance_chunk(state, q, k, v, strength, log_decay, LEVELS, PRECISION)
                Rows = Out + (row[:, None] * HEADS + head) * VALUE_SIZE + column[None, :]
                tl.store(Rows, out, mask=live[:, None] & (column < VALUE_SIZE)[None, :])
            target = tl.load(Targets + sequence)
            Target, writable = _state_tile(
                Matrices, target, head, column, HEADS, KEY_SIZE, VALUE_SIZE, KEY_DIMS
            )
            tl.store(Target, state, mask=writable)


class _ChunkTile(NamedTuple):
    columns: int
    warps: int
    precision: str


def _chunk_tile(problem: DeltaProblem, device: Device) -> _ChunkTile:
    """The dots take float32, as the state may be beyond float16's range, and bfloat16 would blur it."""
    if device.capability >= 80 and problem.dtype != torch.float32:
        return _ChunkTile(32, 4, "tf32")
    # On NVIDIA GPUs these dots become plain multiply-adds, which spill registers on larger tiles.
    return _ChunkTile(16, 8 if device.vendor == "nvidia" else 4, "ieee")


def build_rule(problem: DeltaProblem, device: Device) -> Run:
    heads = problem.value_heads
    shape = {
        "KEY_HEADS": problem.key_heads,
        "HEADS": heads,
        "KEY_SIZE": problem.key_size,
        "VALUE_SIZE": problem.value_size,
        "KEY_DIMS": max(next_power_of_two(problem.key_size), 16),
    }
    tile = _chunk_tile(problem, device)
    decode_columns = 32  # 128 bytes of each row of the state

    def run(
        qkv: Tensor, ba: Tensor, decay: Decay, matrices: Tensor, batch: StateBatch, key_size: int
    ) -> Tensor:
        out = qkv.new_empty((len(qkv), problem.value_width))
        shared = qkv, ba, *decay, matrices, out, *batch
        sequences = len(batch.sources)
        _recurrent[cdiv(problem.value_size, decode_columns), heads, sequences](
            *shared, **shape, COLUMNS=decode_columns, **overlapping(device)
        )
        if not problem.decode_only:
            _chunked[cdiv(problem.value_size, tile.columns), heads, min(sequences, _CHUNKED_SEQUENCES)](
                *shared,
                sequences,
                **shape,
                COLUMNS=tile.columns,
                TOKENS=_CHUNK_TOKENS,
                LEVELS=_CHUNK_TOKENS.bit_length() - 1,
                PRECISION=tile.precision,
                num_warps=tile.warps,
                num_stages=1,
                **overlapping(device),
            )
        return out

    return run
