"""The delta rule in Triton, as three kernels.

The recurrent kernel takes sequences with one token, and every sequence of a verify step. The rest go in
chunks: one kernel solves all chunks side by side, and another carries the state through them in order. Each
column of a head's state depends on no other, so a program owns a few columns and keeps them in registers.
Grids depend on the padded batch alone; rows and pages are read on the device.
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
_SEQUENCES_AT_ONCE = tl.constexpr(256)
# A padded step lists hundreds of sequences, and few of them are prefills. So `_scan_chunks` has programs
# for only this many, and each goes through several.
_CHUNKED_SEQUENCES = 8
_RECURRENT_COLUMNS = 64


@triton.jit
def _inverse_lengths(rows: tl.tensor) -> tl.tensor:
    return tl.rsqrt(tl.sum(rows * rows, axis=1) + _L2_EPS)


@triton.jit
def _load_gates(
    BA: tl.tensor,
    Rate: tl.tensor,
    Bias: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    head: tl.tensor,
    HEADS: tl.constexpr,
) -> tl.tuple:
    """Each token's strength and log of decay. Both are zero where not `live`, so the state stays."""
    B = BA + row * (2 * HEADS) + head
    b = tl.load(B, mask=live, other=0.0).to(tl.float32)
    a = tl.load(B + HEADS, mask=live, other=0.0).to(tl.float32) + tl.load(Bias + head)
    # Softplus. For a small x, log(1 + x) would lose most of its digits.
    x = tl.exp(-tl.abs(a))
    softplus = tl.maximum(a, 0.0) + tl.where(x < 0.01, x * (1 - x * (0.5 - x / 3)), tl.log(1 + x))
    return tl.where(live, tl.sigmoid(b), 0.0), tl.where(live, -tl.load(Rate + head) * softplus, 0.0)


@triton.jit
def _load_q_and_k(
    QKV: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    head: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEY_DIMS: tl.constexpr,
    OPERAND: tl.constexpr,
) -> tl.tuple:
    """One head's q and k as rows, zero where not `live`. They are not scaled, so nothing is rounded."""
    KEY_WIDTH: tl.constexpr = KEY_HEADS * KEY_SIZE
    dim = tl.arange(0, KEY_DIMS)[None, :]
    Q = (
        QKV
        + row[:, None] * (2 * KEY_WIDTH + HEADS * VALUE_SIZE)
        + head // (HEADS // KEY_HEADS) * KEY_SIZE
        + dim
    )
    mask = live[:, None] & (dim < KEY_SIZE)
    return tl.load(Q, mask=mask, other=0.0).to(OPERAND), tl.load(Q + KEY_WIDTH, mask=mask, other=0.0).to(
        OPERAND
    )


@triton.jit
def _load_v(
    QKV: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    head: tl.tensor,
    column: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
) -> tl.tensor:
    FIRST: tl.constexpr = 2 * KEY_HEADS * KEY_SIZE
    V = QKV + row[:, None] * (FIRST + HEADS * VALUE_SIZE) + FIRST + head * VALUE_SIZE + column[None, :]
    return tl.load(V, mask=live[:, None] & (column < VALUE_SIZE)[None, :], other=0.0)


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
    PHASE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Each program takes COLUMNS of one head's state through a sequence, a token at a time."""
    if PHASE != "decode":
        pdl_wait(OVERLAP)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    head = tl.program_id(1)
    sequence = tl.program_id(2)
    first_row = tl.load(QueryStart + sequence).to(tl.int64)
    if PHASE != "decode":
        count = tl.load(QueryStart + sequence + 1) - first_row
        if (count == 0) | ((count > 1) & (PHASE == "mixed")):
            return

    source = tl.load(Sources + sequence)
    target = tl.load(Targets + sequence)
    Source, readable = _state_tile(Matrices, source, head, column, HEADS, KEY_SIZE, VALUE_SIZE, KEY_DIMS)
    state = tl.load(Source, mask=readable, other=0.0)
    if PHASE == "decode":  # the state is on its way while the kernels before this one still run
        pdl_wait(OVERLAP)
    KEY_WIDTH: tl.constexpr = KEY_HEADS * KEY_SIZE
    dim = tl.arange(0, KEY_DIMS)[:, None]
    is_value = column[None, :] < VALUE_SIZE
    for token in range(count if PHASE == "verify" else 1):
        row = first_row + token
        Row = QKV + row * (2 * KEY_WIDTH + HEADS * VALUE_SIZE)
        Q = Row + head // (HEADS // KEY_HEADS) * KEY_SIZE + dim
        q = tl.load(Q, mask=dim < KEY_SIZE, other=0.0).to(tl.float32)
        k = tl.load(Q + KEY_WIDTH, mask=dim < KEY_SIZE, other=0.0).to(tl.float32)
        v = tl.load(Row + 2 * KEY_WIDTH + head * VALUE_SIZE + column[None, :], mask=is_value, other=0.0)
        strength, log_decay = _load_gates(BA, Rate, Bias, row, True, head, HEADS)
        q *= tl.rsqrt(tl.sum(q * q, axis=0) + _L2_EPS)[None, :] * KEY_SIZE**-0.5
        k *= tl.rsqrt(tl.sum(k * k, axis=0) + _L2_EPS)[None, :]
        state *= tl.exp(log_decay)
        state += k * (strength * (v.to(tl.float32) - tl.sum(k * state, axis=0)[None, :]))
        out = tl.sum(q * state, axis=0)[None, :]
        tl.store(Out + (row * HEADS + head) * VALUE_SIZE + column[None, :], out, mask=is_value)
    Target, writable = _state_tile(Matrices, target, head, column, HEADS, KEY_SIZE, VALUE_SIZE, KEY_DIMS)
    tl.store(Target, state, mask=writable)


@triton.jit
def _invert(
    lower: tl.tensor, LEVELS: tl.constexpr, OPERAND: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tensor:
    """The inverse of I + `lower`, which is strictly lower triangular and has 2^LEVELS rows.

    Each level joins neighbouring diagonal blocks whose inverses are known. Summing the powers of `lower`
    would take as many dots, but they grow and cancel when keys are alike.
    """
    i = tl.arange(0, lower.shape[0])[:, None]
    j = tl.arange(0, lower.shape[0])[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -lower, 0.0))
    for level in tl.static_range(1, LEVELS):
        between = tl.where((i ^ j) >> level == 1, -lower, 0.0).to(OPERAND)
        known = inverse.to(OPERAND)
        left = tl.dot(known, between, input_precision=PRECISION)
        inverse = tl.dot(left.to(OPERAND), known, inverse, input_precision=PRECISION)
    return inverse


@triton.jit
def _prefills_in(
    QueryStart: tl.tensor, sequences: tl.tensor, first_row: tl.tensor, stop_row: tl.tensor
) -> tl.tuple:
    """A range of sequences that includes all those with several tokens and a row in this range."""
    first = sequences
    stop = sequences * 0
    for base in range(0, sequences, _SEQUENCES_AT_ONCE):
        sequence = base + tl.arange(0, _SEQUENCES_AT_ONCE)
        starts = tl.load(QueryStart + sequence, mask=sequence < sequences, other=0)
        stops = tl.load(QueryStart + sequence + 1, mask=sequence < sequences, other=0)
        found = (stops - starts > 1) & (starts < stop_row) & (stops > first_row)
        first = tl.minimum(first, tl.min(tl.where(found, sequence, sequences), axis=0))
        stop = tl.maximum(stop, tl.max(tl.where(found, sequence + 1, 0), axis=0))
    return first, stop


@triton.jit
def _decays(log_decay: tl.tensor) -> tl.tuple:
    """The decay to token i from token j, to each token from the chunk's start, and from each to its end."""
    # A difference of two running sums would cancel. So multiples of 1/256, whose sums are exact, are summed
    # apart from the small rest. The floor keeps them exact, and e^-100 is as good as zero.
    log_decay = tl.where(log_decay < -100.0, -100.0, log_decay)
    coarse = tl.ceil(log_decay * 256) / 256
    fine = log_decay - coarse
    coarse_sums = tl.cumsum(coarse, axis=0)
    fine_sums = tl.cumsum(fine, axis=0)
    spans = (coarse_sums[:, None] - coarse_sums[None, :]) + (fine_sums[:, None] - fine_sums[None, :])
    token = tl.arange(0, log_decay.shape[0])
    between = tl.exp(tl.where(token[:, None] >= token[None, :], spans, -float("inf")))
    to_end = (tl.sum(coarse, axis=0) - coarse_sums) + (tl.sum(fine, axis=0) - fine_sums)
    return between, tl.exp(coarse_sums + fine_sums), tl.exp(to_end)


@for_any_tensor_size
@triton.jit(do_not_specialize=["sequences"])
def _solve_chunks(
    QKV: tl.tensor,
    BA: tl.tensor,
    Rate: tl.tensor,
    Bias: tl.tensor,
    Mixes: tl.tensor,
    Factors: tl.tensor,
    QueryStart: tl.tensor,
    sequences: int,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    KEY_DIMS: tl.constexpr,
    TOKENS: tl.constexpr,
    LEVELS: tl.constexpr,
    PRECISION: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """What does not depend on the state, for one head and the chunks that start in TOKENS = 2^LEVELS rows.

    Token i adds k[i]' u[i] to the state. Its update u[i] depends linearly on the chunk's earlier updates, so
    one triangular system gives them all. For each row and head, `Mixes` gets a row of that system's solution,
    and the token's scores for the updates. `Factors` gets the four numbers that `_scan_chunks` reads.
    """
    pdl_wait(OVERLAP)
    MIX: tl.constexpr = Mixes.dtype.element_ty
    OPERAND: tl.constexpr = MIX if tl.float32 == MIX else QKV.dtype.element_ty
    head = tl.program_id(0) % HEADS
    own_row = tl.program_id(0) // HEADS * TOKENS
    token = tl.arange(0, TOKENS)
    first_sequence, stop_sequence = _prefills_in(QueryStart, sequences, own_row, own_row + TOKENS)
    for sequence in range(first_sequence, stop_sequence):
        start = tl.load(QueryStart + sequence)
        stop = tl.load(QueryStart + sequence + 1)
        first = start + tl.cdiv(tl.maximum(own_row - start, 0), TOKENS) * TOKENS
        if (stop - start > 1) & (first < stop):
            row = (first + token).to(tl.int64)
            live = row < stop
            q, k = _load_q_and_k(
                QKV, row, live, head, KEY_HEADS, HEADS, KEY_SIZE, VALUE_SIZE, KEY_DIMS, OPERAND
            )
            strength, log_decay = _load_gates(BA, Rate, Bias, row, live, head, HEADS)
            q_scale = _inverse_lengths(q.to(tl.float32)) * KEY_SIZE**-0.5
            k_scale = _inverse_lengths(k.to(tl.float32))
            between, from_start, to_end = _decays(log_decay)
            place = row * HEADS + head
            tl.store(Factors + 4 * place, from_start * q_scale, mask=live)
            tl.store(Factors + 4 * place + 1, from_start * k_scale, mask=live)
            tl.store(Factors + 4 * place + 2, to_end * k_scale, mask=live)
            tl.store(Factors + 4 * place + 3, from_start, mask=live)

            between *= k_scale[None, :]
            Mix = Mixes + place[:, None] * (2 * TOKENS) + token[None, :]
            scores = tl.dot(q, tl.trans(k), input_precision=PRECISION) * between * q_scale[:, None]
            tl.store(Mix + TOKENS, scores, mask=live[:, None])
            overlaps = (
                tl.dot(k, tl.trans(k), input_precision=PRECISION) * between * (strength * k_scale)[:, None]
            )
            inverse = _invert(
                tl.where(token[:, None] > token[None, :], overlaps, 0.0), LEVELS, MIX, PRECISION
            )
            tl.store(Mix, inverse * strength[None, :], mask=live[:, None])


@for_any_tensor_size
@triton.jit(do_not_specialize=["sequences"])
def _scan_chunks(
    QKV: tl.tensor,
    Mixes: tl.tensor,
    Factors: tl.tensor,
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
    STAGES: tl.constexpr,
    PRECISION: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Each program takes COLUMNS of one head's state through a sequence, a chunk of TOKENS at a time.

    The state, the updates and the outputs are transposed. So each dot's result is the left operand of the
    next, and stays in registers. Every right operand is loaded ahead.
    """
    pdl_wait(OVERLAP)
    MIX: tl.constexpr = Mixes.dtype.element_ty
    OPERAND: tl.constexpr = MIX if tl.float32 == MIX else QKV.dtype.element_ty
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    head = tl.program_id(1)
    token = tl.arange(0, TOKENS)
    identity = (token[:, None] == token[None, :]).to(OPERAND)
    for sequence in range(tl.program_id(2), sequences, tl.num_programs(2)):
        start = tl.load(QueryStart + sequence)
        stop = tl.load(QueryStart + sequence + 1)
        if stop - start > 1:
            source = tl.load(Sources + sequence)
            Source, readable = _state_tile(
                Matrices, source, head, column, HEADS, KEY_SIZE, VALUE_SIZE, KEY_DIMS
            )
            state = tl.trans(tl.load(Source, mask=readable, other=0.0))
            for first in tl.range(start, stop, TOKENS, num_stages=STAGES):
                row = (first + token).to(tl.int64)
                live = row < stop
                q, k = _load_q_and_k(
                    QKV, row, live, head, KEY_HEADS, HEADS, KEY_SIZE, VALUE_SIZE, KEY_DIMS, OPERAND
                )
                v = _load_v(QKV, row, live, head, column, KEY_HEADS, HEADS, KEY_SIZE, VALUE_SIZE)
                place = row * HEADS + head
                Mix = Mixes + place[:, None] * (2 * TOKENS) + token[None, :]
                solution = tl.load(Mix, mask=live[:, None], other=0.0)
                scores = tl.load(Mix + TOKENS, mask=live[:, None], other=0.0)
                q_from_start = tl.load(Factors + 4 * place, mask=live, other=0.0)[None, :]
                k_from_start = tl.load(Factors + 4 * place + 1, mask=live, other=0.0)[None, :]
                k_to_end = tl.load(Factors + 4 * place + 2, mask=live, other=0.0)[None, :]
                last_row = (tl.minimum(first + TOKENS, stop) - 1).to(tl.int64)
                kept = tl.load(Factors + 4 * (last_row * HEADS + head) + 3)

                rounded = state.to(OPERAND)
                recalled = k_from_start * tl.dot(rounded, tl.trans(k), input_precision=PRECISION)
                out = q_from_start * tl.dot(rounded, tl.trans(q), input_precision=PRECISION)
                # This dot is v - recalled. Outside a dot, v would wait its turn in registers, and spill.
                errors = tl.dot(tl.trans(v.to(OPERAND)), identity, -recalled, input_precision=PRECISION)
                updates = tl.dot(errors.to(MIX), tl.trans(solution), input_precision=PRECISION)
                out = tl.dot(updates.to(MIX), tl.trans(scores), out, input_precision=PRECISION)
                state = tl.dot((updates * k_to_end).to(OPERAND), k, state * kept, input_precision=PRECISION)
                Rows = Out + place[:, None] * VALUE_SIZE + column[None, :]
                is_value = live[:, None] & (column < VALUE_SIZE)[None, :]
                tl.store(Rows, tl.trans(out.to(Out.dtype.element_ty)), mask=is_value)
            target = tl.load(Targets + sequence)
            Target, writable = _state_tile(
                Matrices, target, head, column, HEADS, KEY_SIZE, VALUE_SIZE, KEY_DIMS
            )
            tl.store(Target, tl.trans(state), mask=writable)


class _ChunkTile(NamedTuple):
    tokens: int
    columns: int
    solve_warps: int
    scan_warps: int
    stages: int
    mix: torch.dtype  # of the dots among a chunk's tokens. With float32, that of the dots with the state too
    precision: str  # of the dots on float32


def _chunk_tile(problem: DeltaProblem, device: Device) -> _ChunkTile:
    """The state itself is always float32. No dot takes it as float16, whose range it may exceed."""
    if device.capability == 90 and problem.dtype == torch.bfloat16 and 64 <= problem.key_size <= 128:
        # When keys are alike, the solution's terms cancel, and bfloat16 would leave errors of 4%.
        return _ChunkTile(64, 128, 4, 8, 3, torch.float16, "tf32")
    # With 32 tokens in float32, keys of 128 spill registers.
    if device.capability >= 80 and problem.dtype != torch.float32:
        return _ChunkTile(16, 32, 4, 4, 1, torch.float32, "tf32")
    # On NVIDIA GPUs these dots become plain multiply-adds, which spill registers on larger tiles.
    warps = 8 if device.vendor == "nvidia" else 4
    return _ChunkTile(16, 16, warps, warps, 1, torch.float32, "ieee")


def build(problem: DeltaProblem, device: Device) -> Run:
    heads = problem.value_heads
    shape = {
        "KEY_HEADS": problem.key_heads,
        "HEADS": heads,
        "KEY_SIZE": problem.key_size,
        "VALUE_SIZE": problem.value_size,
        "KEY_DIMS": max(next_power_of_two(problem.key_size), 16),
    }
    tile = _chunk_tile(problem, device)
    chunked = {
        **shape,
        "TOKENS": tile.tokens,
        "PRECISION": tile.precision,
        "num_stages": 1,
        **overlapping(device),
    }
    # With 4 warps, Triton would transpose the state through shared memory to match q's layout.
    recurrent = {
        **shape,
        "COLUMNS": _RECURRENT_COLUMNS,
        "PHASE": problem.phase,
        "num_warps": 8,
        **overlapping(device),
    }

    def run(
        qkv: Tensor, ba: Tensor, decay: Decay, matrices: Tensor, batch: StateBatch, key_size: int
    ) -> Tensor:
        rows = len(qkv)
        out = qkv.new_empty((rows, problem.value_width))
        sequences = len(batch.sources)
        grid = cdiv(problem.value_size, _RECURRENT_COLUMNS), heads, sequences
        _recurrent[grid](qkv, ba, *decay, matrices, out, *batch, **recurrent)
        if problem.phase != "mixed":
            return out

        mixes = qkv.new_empty((rows, heads, 2, tile.tokens), dtype=tile.mix)
        factors = qkv.new_empty((rows, heads, 4), dtype=torch.float32)
        levels = tile.tokens.bit_length() - 1
        _solve_chunks[(cdiv(rows, tile.tokens) * heads,)](
            qkv,
            ba,
            *decay,
            mixes,
            factors,
            batch.query_start,
            sequences,
            LEVELS=levels,
            num_warps=tile.solve_warps,
            **chunked,
        )
        _scan_chunks[cdiv(problem.value_size, tile.columns), heads, min(sequences, _CHUNKED_SEQUENCES)](
            qkv,
            mixes,
            factors,
            matrices,
            out,
            *batch,
            sequences,
            COLUMNS=tile.columns,
            STAGES=tile.stages,
            num_warps=tile.scan_warps,
            **chunked,
        )
        return out

    return run
