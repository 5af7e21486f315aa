"""Logprobs in Triton: one launch, which reads each logit once.

Several programs share a row. For each tile they store its largest logit, its sum of exponentials, and how
many logits beat the row's own token. They also store each group's maximum. The last program to finish joins
the tiles. It then takes the likeliest tokens one at a time, and for each reads only the group that holds it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from eightfold.dispatch import Device, Run
from eightfold.kernels.common.arrivals import arrival_counters
from eightfold.kernels.common.triton import for_any_tensor_size, overlapping, pdl_wait
from eightfold.kernels.sampling.logprobs.op import MAX_TOP, Logprobs
from eightfold.kernels.sampling.op import LogitsProblem
from eightfold.kernels.sampling.tiles import RowTiles, Tiling
from eightfold.kernels.sampling.triton import LOWEST, finished_last, first_best

_COLUMNS = tl.constexpr(1 + MAX_TOP)


@triton.jit
def _likeliest_tokens(
    Logits: tl.tensor,
    Maxima: tl.tensor,
    own_token: tl.tensor,
    top: tl.tensor,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
) -> tl.tensor:
    """`own_token`, then the `top` likeliest tokens with the lowest id first among equals, and then zeros."""
    columns = tl.arange(0, _COLUMNS)
    token_ids = tl.where(columns == 0, own_token, 0)
    groups = tl.arange(0, PADDED_GROUPS)
    # -inf marks what is taken or past the row, so logits of -inf are raised to LOWEST.
    maxima = tl.load(Maxima + groups, mask=groups * GROUP < WIDTH, other=0.0, cache_modifier=".cg")
    maxima = tl.where(groups * GROUP < WIDTH, tl.maximum(maxima, LOWEST), -float("inf"))
    last_best = tl.full((), float("inf"), tl.float32)
    last_token = own_token
    for column in range(1, top + 1):
        best, group = first_best(maxima, groups)
        tokens = group * GROUP + tl.arange(0, GROUP)
        values = tl.maximum(tl.load(Logits + tokens, mask=tokens < WIDTH, other=0.0).to(tl.float32), LOWEST)
        values = tl.where(tokens < WIDTH, values, -float("inf"))
        is_next = (values == best) & (tokens > tl.where(best == last_best, last_token, -1))
        last_token = tl.min(tl.where(is_next, tokens, WIDTH - 1), axis=0)
        last_best = best
        token_ids = tl.where(columns == column, last_token, token_ids)
        is_left = (values < best) | ((values == best) & (tokens > last_token))
        maxima = tl.where(groups == group, tl.max(tl.where(is_left, values, -float("inf")), axis=0), maxima)
    return token_ids


@for_any_tensor_size
@triton.jit
def _logprobs(
    Logits: tl.tensor,
    OwnTokens: tl.tensor,
    Tops: tl.tensor,
    TokenIds: tl.tensor,
    Out: tl.tensor,
    Ranks: tl.tensor,
    Maxima: tl.tensor,
    Peaks: tl.tensor,
    Masses: tl.tensor,
    Counts: tl.tensor,
    Arrivals: tl.tensor,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    TILE_GROUPS: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    pdl_wait(OVERLAP)
    row = tl.program_id(0).to(tl.int64)
    splits = tl.num_programs(1)
    columns = tl.arange(0, _COLUMNS)
    TokenIds += row * _COLUMNS
    Out += row * _COLUMNS
    top = tl.load(Tops + row)
    if top < 0:
        tl.store(TokenIds + columns, 0)
        tl.store(Out + columns, 0.0)
        tl.store(Ranks + row, 0)
        return

    TILES: tl.constexpr = (WIDTH + TILE_GROUPS * GROUP - 1) // (TILE_GROUPS * GROUP)
    PADDED_TILES: tl.constexpr = PADDED_GROUPS // TILE_GROUPS
    Logits += row * WIDTH
    Maxima += row * PADDED_GROUPS
    Peaks += row * PADDED_TILES
    Masses += row * PADDED_TILES
    Counts += row * PADDED_TILES
    own_token = tl.load(OwnTokens + row)
    own_logit = tl.load(Logits + own_token).to(tl.float32)
    for tile in range(tl.program_id(1), TILES, splits):
        groups = tile * TILE_GROUPS + tl.arange(0, TILE_GROUPS)
        tokens = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
        values = tl.load(Logits + tokens, mask=tokens < WIDTH, other=-float("inf")).to(tl.float32)
        values = tl.where(values == values, values, float("inf"))  # a NaN invalidates its row, like infinity
        maxima = tl.max(values, axis=1)
        tile_peak = tl.max(maxima, axis=0)
        tl.store(Maxima + groups, maxima)
        tl.store(Peaks + tile, tile_peak)
        tl.store(Masses + tile, tl.sum(tl.exp(values - _or_zero(tile_peak))))
        tl.store(Counts + tile, tl.sum((values > own_logit).to(tl.int32)))
    if not finished_last(Arrivals + row, splits):
        return

    parts = tl.arange(0, PADDED_TILES)
    peaks = tl.load(Peaks + parts, mask=parts < TILES, other=-float("inf"), cache_modifier=".cg")
    masses = tl.load(Masses + parts, mask=parts < TILES, other=0.0, cache_modifier=".cg")
    counts = tl.load(Counts + parts, mask=parts < TILES, other=0, cache_modifier=".cg")
    peak = tl.max(peaks, axis=0)
    is_finite = tl.abs(peak) < float("inf")
    peak = _or_zero(peak)
    mass = tl.where(is_finite, tl.sum(masses * tl.exp(peaks - peak), axis=0), 1.0)

    token_ids = _likeliest_tokens(
        Logits,
        Maxima,
        tl.where(is_finite, own_token, 0),
        tl.where(is_finite, top, 0),
        WIDTH,
        GROUP,
        PADDED_GROUPS,
    )
    logprobs = tl.load(Logits + token_ids).to(tl.float32) - peak - tl.log(mass)
    tl.store(TokenIds + columns, token_ids)
    tl.store(Out + columns, tl.where(columns <= top, tl.where(is_finite, logprobs, float("nan")), 0.0))
    tl.store(Ranks + row, tl.where(is_finite, tl.sum(counts, axis=0) + 1, 0))


@triton.jit
def _or_zero(peak: tl.tensor) -> tl.tensor:
    """Subtracting an infinite peak would give NaN."""
    return tl.where(tl.abs(peak) < float("inf"), peak, 0.0)


def build(problem: LogitsProblem, device: Device, tiling: Tiling | None = None) -> Run:
    tiling = tiling or Tiling()
    tiles = RowTiles(problem.width, device, tiling)
    options = tiles.options | overlapping(device)

    def run(logits: Tensor, tokens: Tensor, tops: Tensor) -> Logprobs:
        rows = len(logits)
        result = Logprobs(
            token_ids=tokens.new_empty((rows, 1 + MAX_TOP)),
            logprobs=tokens.new_empty((rows, 1 + MAX_TOP), dtype=torch.float32),
            ranks=tokens.new_empty(rows),
        )
        maxima = result.logprobs.new_empty((rows, tiles.padded_groups))
        peaks = maxima.new_empty((rows, tiles.padded_tiles))
        masses = torch.empty_like(peaks)
        counts = tokens.new_empty((rows, tiles.padded_tiles))
        _logprobs[rows, tiles.splits(rows)](
            logits,
            tokens,
            tops,
            *result,
            maxima,
            peaks,
            masses,
            counts,
            arrival_counters(logits.device),
            **options,
        )
        return result

    return run
