"""LoRA's shrink and expand in Triton.

Each program takes a tile of rows in their original order, and does one masked dot for each adapter among
them. In prefill a tile mostly has one adapter. In decode each row may have its own, so there the adapter
slots are divided among "lanes": programs that share a tile, and store disjoint rows of it.
"""

from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from eightfold.dispatch import Device, Run
from eightfold.kernels.common.fp8 import cdiv, next_power_of_two
from eightfold.kernels.common.triton import for_any_tensor_size, overlapping, pdl_wait
from eightfold.kernels.lora.op import FEW, MANY, RANK_UNIT, SOME, LoraProblem, Shrunk

_NO_SLOT = tl.constexpr(2**30)  # above every adapter slot; it ends the loop over a tile's adapters


@triton.jit
def _own_rows(Slots: tl.tensor, m: tl.tensor, M: int, LANES: tl.constexpr) -> tl.tuple:
    """A mask of this lane's rows, and their adapter slots (-1 elsewhere). Lane 0 has rows with no adapter."""
    slots = tl.load(Slots + m, mask=m < M, other=-1)
    own = (m < M) & (tl.maximum(slots, 0) % LANES == tl.program_id(1))
    return own, tl.where(own, slots, -1)


@triton.jit
def _next_slot(slots: tl.tensor, slot: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(slots > slot, slots, _NO_SLOT), axis=0)


@for_any_tensor_size
@triton.jit(do_not_specialize=["M"], do_not_specialize_on_alignment=["Slots"])
def _shrink(
    X: tl.tensor,
    A: tl.tensor,
    Slots: tl.tensor,
    Parts: tl.tensor,
    M: int,
    x_stride: int,
    K: tl.constexpr,
    RANKS: tl.constexpr,
    DEPTH: tl.constexpr,
    LANES: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_R: tl.constexpr,
    TILE_K: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """RANKS is the LoRA rank times the number of modules."""
    m = tl.program_id(0) // (RANKS // TILE_R) * TILE_M + tl.arange(0, TILE_M)
    r = tl.program_id(0) % (RANKS // TILE_R) * TILE_R + tl.arange(0, TILE_R)
    own, slots = _own_rows(Slots, m, M, LANES)
    slot = _next_slot(slots, -1)
    split = tl.program_id(2)
    row = m.to(tl.int64)[:, None]
    pdl_wait(OVERLAP)

    total = tl.zeros((TILE_M, TILE_R), tl.float32)
    while slot < _NO_SLOT:
        Adapter = A + (slot.to(tl.int64) * RANKS + r[:, None]) * K
        for step in range(0, K if K < DEPTH else DEPTH, TILE_K):
            k = split * DEPTH + step + tl.arange(0, TILE_K)[None, :]
            x = tl.load(X + row * x_stride + k, mask=(slots == slot)[:, None] & (k < K), other=0.0)
            a = tl.load(Adapter + k, mask=k < K, other=0.0)
            total = tl.dot(x, tl.trans(a), total, input_precision="ieee")
        slot = _next_slot(slots, slot)
    tl.store(Parts + (split * M + row) * RANKS + r[None, :], total, mask=own[:, None])


@triton.jit
def _add_product(
    total: tl.tensor, Parts: tl.tensor, wanted: tl.tensor, factor: tl.tensor, B: tl.tensor
) -> tl.tensor:
    """`Parts` is [splits, rows, ranks], and `B` is [columns, ranks]."""
    parts = tl.load(Parts, mask=wanted, other=0.0)
    b = tl.load(B)
    return tl.dot((tl.sum(parts, axis=0) * factor).to(b.dtype), tl.trans(b), total, input_precision="ieee")


@for_any_tensor_size
@triton.jit(do_not_specialize=["M"], do_not_specialize_on_alignment=["Slots"])
def _expand(
    Y: tl.tensor,
    Parts: tl.tensor,
    Squares: tl.tensor,
    B: tl.tensor,
    Slots: tl.tensor,
    Out: tl.tensor,
    M: int,
    N0: tl.constexpr,
    N1: tl.constexpr,
    N2: tl.constexpr,
    RANK: tl.constexpr,
    SPLITS: tl.constexpr,
    GATED: tl.constexpr,
    LANES: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_R: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_SPLITS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """N0 to N2 are the modules' widths. A tile lies in one module, or with GATED in both gate and up."""
    N: tl.constexpr = N0 + N1 + N2
    RANKS: tl.constexpr = RANK * (3 if N2 else 2 if N1 else 1)
    # The first column tile of the second module, and of the third.
    SECOND: tl.constexpr = (N0 + TILE_N - 1) // TILE_N
    THIRD: tl.constexpr = SECOND + (N1 + TILE_N - 1) // TILE_N
    TILES: tl.constexpr = SECOND if GATED else THIRD + (N2 + TILE_N - 1) // TILE_N

    tile = tl.program_id(0) % TILES
    after_first = (tile >= SECOND).to(tl.int32)
    after_second = (tile >= THIRD).to(tl.int32)
    unused = after_first * (SECOND * TILE_N - N0) + after_second * ((THIRD - SECOND) * TILE_N - N1)
    n = tile * TILE_N - unused + tl.arange(0, TILE_N)
    stop = N0 + after_first * N1 + after_second * N2
    m = tl.program_id(0) // TILES * TILE_M + tl.arange(0, TILE_M)
    own, slots = _own_rows(Slots, m, M, LANES)
    slot = _next_slot(slots, -1)
    row = m.to(tl.int64)[:, None]
    pdl_wait(OVERLAP)

    split = tl.arange(0, TILE_SPLITS)[:, None, None]
    factor = 1.0
    place = split * M + row[None, :, :]
    if Squares is not None:
        squares = tl.load(Squares + place, mask=(slots >= 0)[None, :, None] & (split < SPLITS), other=0.0)
        factor = tl.rsqrt(tl.where((slots >= 0)[:, None], tl.sum(squares, axis=0), 1.0))
    Parts += place * RANKS + (after_first + after_second) * RANK
    Y += row * N + n[None, :]
    stored = own[:, None] & (n < stop)[None, :]
    total = tl.load(Y, mask=stored, other=0.0).to(tl.float32)
    if GATED:
        up = tl.load(Y + N0, mask=stored, other=0.0).to(tl.float32)
    while slot < _NO_SLOT:
        wanted = (slots == slot)[None, :, None] & (split < SPLITS)
        # Rows past the module's end read its last row again; their results are never stored.
        Adapter = B + (slot.to(tl.int64) * N + tl.minimum(n, stop - 1)[:, None]) * RANK
        for step in tl.range(0, RANK, TILE_R, num_stages=1):
            r = step + tl.arange(0, TILE_R)[None, :]
            total = _add_product(total, Parts + r[None, :, :], wanted, factor, Adapter + r)
            if GATED:
                up = _add_product(up, Parts + RANK + r[None, :, :], wanted, factor, Adapter + N0 * RANK + r)
        slot = _next_slot(slots, slot)

    if GATED:
        gate = total.to(Y.dtype.element_ty).to(tl.float32)
        total = gate * tl.sigmoid(gate) * up.to(Y.dtype.element_ty).to(tl.float32)
    tl.store(Out + row * (N0 if GATED else N) + n[None, :], total, mask=stored)


class _Tiles(NamedTuple):
    lanes: int
    m: int
    rank: int
    k: int
    n: int


def _tiles(problem: LoraProblem, device: Device) -> _Tiles:
    rank_tile = RANK_UNIT if problem.rank % 32 else 32
    tiles = {
        FEW: _Tiles(8, 16, RANK_UNIT, 128, 128),
        SOME: _Tiles(4, 32, RANK_UNIT, 128, 128),
        MANY: _Tiles(1, 32, rank_tile, 128, 128),
    }[problem.tokens]
    # Without a matrix instruction, both operands of a dot are held whole in registers.
    if device.is_gpu and (device.capability == 75 or problem.dtype == torch.float32):
        tiles = _Tiles(tiles.lanes, 16, RANK_UNIT, 32, 64)
    return tiles._replace(lanes=min(tiles.lanes, problem.slots))


def build_shrink(problem: LoraProblem, device: Device) -> Run:
    tiles = _tiles(problem, device)
    ranks = problem.ranks
    splits = problem.splits
    constants = {
        "K": problem.k,
        "RANKS": ranks,
        "DEPTH": problem.depth,
        "LANES": tiles.lanes,
        "TILE_M": tiles.m,
        "TILE_R": tiles.rank,
        "TILE_K": tiles.k,
    }

    def run(x: Tensor, a: Tensor, slots: Tensor, depth: int) -> Shrunk:
        parts = x.new_empty((splits, len(x), ranks), dtype=torch.float32)
        _shrink[cdiv(len(x), tiles.m) * (ranks // tiles.rank), tiles.lanes, splits](
            x, a, slots, parts, len(x), x.stride(0), **constants, **overlapping(device)
        )
        return Shrunk(parts)

    return run


def build_expand(problem: LoraProblem, device: Device, gated: bool = False) -> Run:
    tiles = _tiles(problem, device)
    out_widths = problem.widths[:1] if gated else problem.widths
    columns = sum(cdiv(width, tiles.n) for width in out_widths)
    n0, n1, n2 = problem.padded_widths
    constants = {
        "N0": n0,
        "N1": n1,
        "N2": n2,
        "RANK": problem.rank,
        "SPLITS": problem.splits,
        "GATED": gated,
        "LANES": tiles.lanes,
        "TILE_M": tiles.m,
        "TILE_R": tiles.rank,
        "TILE_N": tiles.n,
        "TILE_SPLITS": next_power_of_two(problem.splits),
    }

    def run(y: Tensor, shrunk: Shrunk, b: Tensor, slots: Tensor, widths: tuple[int, ...]) -> Tensor:
        out = y.new_empty((len(y), sum(out_widths)))
        _expand[cdiv(len(y), tiles.m) * columns, tiles.lanes](
            y, *shrunk, b, slots, out, len(y), **constants, **overlapping(device)
        )
        return out

    return run


build_gated = partial(build_expand, gated=True)
