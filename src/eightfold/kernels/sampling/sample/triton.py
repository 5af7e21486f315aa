"""Sampling in Triton, with no sort. Several programs share a row, and the last to finish joins their work.

`_prepare` makes one pass over the logits. It applies masks, biases and penalties, and stores each group's
maximum. Its last program finds the *floor*: the smallest logit that min-p and top-k keep. It then lists the
*live* groups, which are those that reach the floor. Later passes read only those.

`_race` makes a *round*: one pass over the live groups, which adds up the weights from the floor up. A round
that *draws* also finds the token with the best weight / noise. That is the sample, unless the row has a
top-p.

Top-p keeps a token if the weight of the likelier tokens is under top_p of the total. So the floor rises to
just above the drawn token, and the next round *checks* that weight. If it is too much, the round after draws
again from those likelier tokens. A token's noise is the same in every round, so the first token that passes
is the winner among all kept tokens. A row draws 1 + ln(1 / top_p) times on average. The first rounds are a
launch each, and the last program of the last launch does any others alone.

Bytes for each token of a row, with 16-bit logits:

- `_prepare` reads 2. A bias adds 4, and a history 4. A row with either, or a mask, also writes 4.
- A round reads 2 for each live token, or those 4. Top-k leaves about k groups live. Without top-k or min-p
  all are live in the first round, and in later ones only if the distribution is flat, as with dummy weights.

Only a draw has much arithmetic: about 70 instructions a token on sm_90, against 20 for a check.

Sums are made for each tile, and then over the tiles. So no bit depends on how many programs share a row.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from eightfold.dispatch import Device, Run
from eightfold.kernels.common.arrivals import arrival_counters
from eightfold.kernels.common.triton import for_any_tensor_size, overlapping, pdl_wait
from eightfold.kernels.sampling.op import LogitsProblem
from eightfold.kernels.sampling.sample import reference, state
from eightfold.kernels.sampling.sample.state import SamplingState, Settings
from eightfold.kernels.sampling.tiles import RowTiles, Tiling
from eightfold.kernels.sampling.triton import LOWEST, finished_last, first_best

_COLUMNS = Settings(*map(tl.constexpr, range(len(Settings._fields))))
_SETTINGS = tl.constexpr(len(_COLUMNS))
_MASKED = _COLUMNS.masked
_BIASED = _COLUMNS.biased
_MAY_STOP_AT = _COLUMNS.may_stop_at
_REPETITION = _COLUMNS.repetition_penalty
_FREQUENCY = _COLUMNS.frequency_penalty
_PRESENCE = _COLUMNS.presence_penalty
_TEMPERATURE = _COLUMNS.temperature
_MIN_P_MARGIN = _COLUMNS.min_p_margin
_TOP_K = _COLUMNS.top_k
_TOP_P = _COLUMNS.top_p
_SEED_LOW = _COLUMNS.seed_low
_SEED_HIGH = _COLUMNS.seed_high

_IN_PROMPT = tl.constexpr(state.IN_PROMPT)
_IS_STOP = tl.constexpr(state.IS_STOP)
_OUTPUT_COUNT = tl.constexpr(state.OUTPUT_COUNT)
_MIX_FIRST = tl.constexpr(reference.MIX_FIRST)
_MIX_SECOND = tl.constexpr(reference.MIX_SECOND)
_GOLDEN = tl.constexpr(reference.GOLDEN)
_LARGEST_UNIFORM = tl.constexpr(reference.LARGEST_UNIFORM)

# What one launch leaves for the next: an int32 [rows, 4] of these.
_LIVE = tl.constexpr(0)  # how many groups are live; 0 once the row has its token
_FLOOR = tl.constexpr(1)  # as a key
_PEAK = tl.constexpr(2)  # the bits of the largest logit
_LIMIT = tl.constexpr(3)  # the bits of top_p times the total weight; 0 before the first round
_PROGRESS = tl.constexpr(4)

_MINUS_LN_2 = tl.constexpr(-math.log(2))
_INFINITY_KEY = tl.constexpr(0x7F800000)
_SMALLEST_ALLOWED_KEY = tl.constexpr(-0x7F7FFFFE)  # just above LOWEST, which marks a forbidden token


@triton.jit
def _key(values: tl.tensor) -> tl.tensor:
    """Integers in the order of the floats, with one key for both zeros. The next float has the next key."""
    bits = values.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ ((bits >> 16) & 0xFFFF)) * _MIX_FIRST
    bits = (bits ^ ((bits >> 13) & 0x7FFFF)) * _MIX_SECOND
    return bits ^ ((bits >> 16) & 0xFFFF)


@triton.jit
def _noise_key(Setting: tl.tensor, position: tl.tensor) -> tl.tuple:
    low = tl.load(Setting + _SEED_LOW).to(tl.int32)
    high = tl.load(Setting + _SEED_HIGH).to(tl.int32) ^ _mix(low + _GOLDEN)
    low ^= _mix(high + position)
    return low, high ^ _mix(low + _GOLDEN)


@triton.jit
def _noise(tokens: tl.tensor, key_low: tl.tensor, key_high: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """The reference's `exponential_noise`."""
    bits = _mix(_mix(tokens + key_low) ^ key_high) & 0x7FFFFFFF
    u = tl.minimum((bits.to(tl.float32) + 0.5) * (1 / 2147483648), _LARGEST_UNIFORM)
    if PTX:  # one instruction in place of 25. Where it is used, its relative error is under 1e-5
        log2 = tl.inline_asm_elementwise(
            "lg2.approx.ftz.f32 $0, $1;", "=f,f", [1 - u], tl.float32, is_pure=True, pack=1
        )
    else:
        log2 = tl.log2(1 - u)
    # Triton has no portable log1p. For small u, where 1 - u loses digits, four terms of the series suffice.
    return tl.where(u < 1 / 32, u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4)))), log2 * _MINUS_LN_2)


@triton.jit
def _read_flags(Setting: tl.tensor, position: tl.tensor) -> tl.tuple:
    """Whether the row has a mask, a bias, a ban on stop tokens, and penalties."""
    penalized = tl.load(Setting + _REPETITION).to(tl.float32) != 1
    penalized |= tl.load(Setting + _FREQUENCY).to(tl.float32) != 0
    penalized |= tl.load(Setting + _PRESENCE).to(tl.float32) != 0
    bans_stops = position < tl.load(Setting + _MAY_STOP_AT).to(tl.int32)
    return tl.load(Setting + _MASKED) != 0, tl.load(Setting + _BIASED) != 0, bans_stops, penalized


@triton.jit
def _load_mask(
    Masks: tl.tensor, slot: tl.tensor, groups: tl.tensor, WIDTH: tl.constexpr, GROUP: tl.constexpr
) -> tl.tensor:
    """1 for each allowed token of these groups, and 0 for the others."""
    BYTES: tl.constexpr = (WIDTH + 7) // 8
    places = groups[:, None] * (GROUP // 8) + tl.arange(0, GROUP // 8)[None, :]
    packed = tl.load(Masks + slot * BYTES + places, mask=places < BYTES, other=0).to(tl.int32)
    bits = (packed[:, :, None] >> tl.arange(0, 8)[None, None, :]) & 1
    return tl.reshape(bits, (groups.shape[0], GROUP))


@triton.jit
def _forbid(values: tl.tensor, is_forbidden: tl.tensor) -> tl.tensor:
    """Infinities stay, and no new ones are made, so the peak still tells whether the logits were finite."""
    return tl.where(is_forbidden & (tl.abs(values) < float("inf")), LOWEST, values)


@triton.jit
def _penalize(values: tl.tensor, history: tl.tensor, Setting: tl.tensor) -> tl.tensor:
    repetition = tl.load(Setting + _REPETITION).to(tl.float32)
    if repetition != 1:
        factor = tl.where((history & (_IN_PROMPT | _OUTPUT_COUNT)) != 0, repetition, 1.0)
        values = tl.where(values > 0, tl.div_rn(values, factor), values * factor)
    counts = history & _OUTPUT_COUNT
    values -= tl.load(Setting + _FREQUENCY).to(tl.float32) * counts.to(tl.float32)
    return values - tl.where(counts > 0, tl.load(Setting + _PRESENCE).to(tl.float32), 0.0)


@triton.jit
def _list_live_groups(maxima: tl.tensor, floor: tl.tensor, Live: tl.tensor) -> tl.tensor:
    """Stores the groups whose maxima reach `floor`, in order, and returns their number. Both are keys."""
    is_live = maxima >= floor
    ones = is_live.to(tl.int32)
    tl.debug_barrier()  # other threads may still be reading the last list
    tl.store(Live + tl.cumsum(ones, axis=0) - 1, tl.arange(0, maxima.shape[0]), mask=is_live)
    tl.debug_barrier()
    return tl.sum(ones, axis=0)


@triton.jit
def _load_live_tile(
    Logits: tl.tensor,
    Adjusted: tl.tensor,
    is_adjusted: tl.tensor,
    Live: tl.tensor,
    live: tl.tensor,
    tile: tl.tensor,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    TILE_GROUPS: tl.constexpr,
) -> tl.tuple:
    """One tile's worth of the listed groups: their token ids, and their values, padded with -inf."""
    places = tile * TILE_GROUPS + tl.arange(0, TILE_GROUPS)
    past_the_row: tl.constexpr = (WIDTH + GROUP - 1) // GROUP
    groups = tl.load(Live + places, mask=places < live, other=past_the_row, cache_modifier=".cg")
    tokens = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    if is_adjusted:
        values = tl.load(Adjusted + tokens, mask=tokens < WIDTH, other=-float("inf"), cache_modifier=".cg")
    else:
        values = tl.load(Logits + tokens, mask=tokens < WIDTH, other=-float("inf")).to(tl.float32)
    return tokens, values


@triton.jit
def _load_maxima(
    Maxima: tl.tensor, WIDTH: tl.constexpr, GROUP: tl.constexpr, PADDED_GROUPS: tl.constexpr
) -> tl.tensor:
    groups = tl.arange(0, PADDED_GROUPS)
    return tl.load(Maxima + groups, mask=groups * GROUP < WIDTH, other=-float("inf"), cache_modifier=".cg")


@triton.jit
def _top_k_floor(
    Logits: tl.tensor,
    Adjusted: tl.tensor,
    is_adjusted: tl.tensor,
    Live: tl.tensor,
    maxima: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    top_k: tl.tensor,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    TILE_GROUPS: tl.constexpr,
) -> tl.tensor:
    """Bisects the keys from `low` to `high` for a floor that keeps `top_k` tokens, and those that tie.

    Each step moves a bound on to a key that the row has, so it takes far fewer steps than a key has bits.
    """
    while low < high:
        pivot = (low | high) - ((low ^ high) >> 1)  # their mean, rounded up, with no overflow
        if tl.sum((maxima >= pivot).to(tl.int32), axis=0) >= top_k:  # the maxima alone settle it
            low = tl.min(tl.where(maxima >= pivot, maxima, high), axis=0)
        else:
            live = _list_live_groups(maxima, pivot, Live)
            count = tl.zeros_like(live)
            next_above = high
            next_below = tl.max(tl.where(maxima < pivot, maxima, low), axis=0)
            for tile in range(0, tl.cdiv(live, TILE_GROUPS)):
                _, values = _load_live_tile(
                    Logits, Adjusted, is_adjusted, Live, live, tile, WIDTH, GROUP, TILE_GROUPS
                )
                keys = _key(values)
                count += tl.sum((keys >= pivot).to(tl.int32))
                next_above = tl.min(tl.where(keys >= pivot, keys, next_above))
                next_below = tl.max(tl.where(keys < pivot, tl.maximum(keys, next_below), next_below))
            low = tl.where(count >= top_k, next_above, low)
            high = tl.where(count > top_k, high, tl.where(count == top_k, low, next_below))
    return low


@for_any_tensor_size
@triton.jit
def _prepare(
    Logits: tl.tensor,
    Slots: tl.tensor,
    Positions: tl.tensor,
    Settings: tl.tensor,
    Masks: tl.tensor,
    Biases: tl.tensor,
    History: tl.tensor,
    Tokens: tl.tensor,
    Adjusted: tl.tensor,
    Maxima: tl.tensor,
    Live: tl.tensor,
    Progress: tl.tensor,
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
    slot = tl.load(Slots + row).to(tl.int64)
    Setting = Settings + slot * _SETTINGS
    Logits += row * WIDTH
    Adjusted += row * WIDTH
    Maxima += row * PADDED_GROUPS
    Live += row * PADDED_GROUPS
    Progress += row * _PROGRESS
    masked, biased, bans_stops, penalized = _read_flags(Setting, tl.load(Positions + row))
    is_adjusted = masked | biased | bans_stops | penalized

    TILE: tl.constexpr = TILE_GROUPS * GROUP
    for tile in range(tl.program_id(1), (WIDTH + TILE - 1) // TILE, splits):
        groups = tile * TILE_GROUPS + tl.arange(0, TILE_GROUPS)
        tokens = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
        inside = tokens < WIDTH
        values = tl.load(Logits + tokens, mask=inside, other=-float("inf")).to(tl.float32)
        values = tl.where(values == values, values, float("inf"))  # a NaN invalidates its row, like infinity
        if biased:
            values += tl.load(Biases + slot * WIDTH + tokens, mask=inside, other=0.0)
        if bans_stops | penalized:
            history = tl.load(History + slot * WIDTH + tokens, mask=inside, other=0)
            values = _penalize(values, history, Setting)
            values = _forbid(values, (history & tl.where(bans_stops, _IS_STOP, 0)) != 0)
        if masked:
            values = _forbid(values, _load_mask(Masks, slot, groups, WIDTH, GROUP) == 0)
        if is_adjusted:
            tl.store(Adjusted + tokens, values, mask=inside)
        tl.store(Maxima + groups, tl.max(values, axis=1))
    if not finished_last(Arrivals + row, splits):
        return

    maxima = _load_maxima(Maxima, WIDTH, GROUP, PADDED_GROUPS)
    peak = tl.max(maxima, axis=0)
    is_finite = tl.abs(peak) < float("inf")
    is_greedy = tl.load(Setting + _TEMPERATURE) == 0
    margin = tl.where(is_greedy, 0.0, tl.load(Setting + _MIN_P_MARGIN).to(tl.float32))
    floor = _key(tl.where(is_finite, peak, 0.0) + margin)
    floor = tl.where(is_finite, tl.maximum(floor, _SMALLEST_ALLOWED_KEY), _INFINITY_KEY + 1)
    keys = _key(maxima)
    top_k = tl.load(Setting + _TOP_K).to(tl.int32)
    if top_k > 0:
        floor = _top_k_floor(
            Logits, Adjusted, is_adjusted, Live, keys, floor, _key(peak), top_k, WIDTH, GROUP, TILE_GROUPS
        )
    live = _list_live_groups(keys, floor, Live)
    tl.store(Progress + _LIVE, live)
    tl.store(Progress + _FLOOR, floor)
    tl.store(Progress + _PEAK, peak.to(tl.int32, bitcast=True))
    tl.store(Progress + _LIMIT, 0)
    tl.store(Tokens + row, tl.where(is_finite & (live == 0), 0, -1))  # with -1, a live row draws next


@for_any_tensor_size
@triton.jit(do_not_specialize=["launches_left"])
def _race(
    Logits: tl.tensor,
    Slots: tl.tensor,
    Positions: tl.tensor,
    Settings: tl.tensor,
    History: tl.tensor,
    Tokens: tl.tensor,
    Adjusted: tl.tensor,
    Maxima: tl.tensor,
    Live: tl.tensor,
    Progress: tl.tensor,
    Masses: tl.tensor,
    Scores: tl.tensor,
    Winners: tl.tensor,
    Arrivals: tl.tensor,
    launches_left: tl.tensor,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    TILE_GROUPS: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    PTX: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    pdl_wait(OVERLAP)
    row = tl.program_id(0).to(tl.int64)
    Progress += row * _PROGRESS
    # Only the row's last program writes its progress, so all of its programs read the same.
    live = tl.load(Progress + _LIVE, cache_modifier=".cg")
    if live == 0:
        return
    floor = tl.load(Progress + _FLOOR, cache_modifier=".cg")
    peak = tl.load(Progress + _PEAK, cache_modifier=".cg").to(tl.float32, bitcast=True)
    limit = tl.load(Progress + _LIMIT, cache_modifier=".cg").to(tl.float32, bitcast=True)
    candidate = tl.load(Tokens + row, cache_modifier=".cg")

    PADDED_TILES: tl.constexpr = PADDED_GROUPS // TILE_GROUPS
    Logits += row * WIDTH
    Adjusted += row * WIDTH
    Maxima += row * PADDED_GROUPS
    Live += row * PADDED_GROUPS
    Masses += row * PADDED_TILES
    Scores += row * PADDED_TILES
    Winners += row * PADDED_TILES
    slot = tl.load(Slots + row).to(tl.int64)
    position = tl.load(Positions + row)
    Setting = Settings + slot * _SETTINGS
    masked, biased, bans_stops, penalized = _read_flags(Setting, position)
    is_adjusted = masked | biased | bans_stops | penalized
    key_low, key_high = _noise_key(Setting, position)
    top_p = tl.load(Setting + _TOP_P).to(tl.float32)
    temperature = tl.load(Setting + _TEMPERATURE).to(tl.float32)
    is_greedy = temperature == 0
    inverse_temperature = 1 / tl.where(is_greedy, 1.0, temperature)

    split = tl.program_id(1)
    splits = tl.num_programs(1)
    running = live > 0
    while running:
        draws = candidate < 0
        tiles = tl.cdiv(live, TILE_GROUPS)
        for tile in range(split, tiles, splits):
            tokens, values = _load_live_tile(
                Logits, Adjusted, is_adjusted, Live, live, tile, WIDTH, GROUP, TILE_GROUPS
            )
            weights = tl.where(_key(values) >= floor, tl.exp((values - peak) * inverse_temperature), 0.0)
            tl.store(Masses + tile, tl.sum(weights))
            if draws:
                # A greedy row's floor is its peak. With no noise, the first token at the peak wins.
                scores = tl.where(is_greedy, weights, weights / _noise(tokens, key_low, key_high, PTX))
                best = tl.max(scores)
                tl.store(Scores + tile, best)
                tl.store(Winners + tile, tl.min(tl.where(scores == best, tokens, WIDTH - 1)))

        running = finished_last(Arrivals + row, splits)
        if running:
            parts = tl.arange(0, PADDED_TILES)
            mass = tl.sum(
                tl.load(Masses + parts, mask=parts < tiles, other=0.0, cache_modifier=".cg"), axis=0
            )
            if draws:
                _, candidate = first_best(
                    tl.load(Scores + parts, mask=parts < tiles, other=-1.0, cache_modifier=".cg"),
                    tl.load(Winners + parts, mask=parts < tiles, other=0, cache_modifier=".cg"),
                )
                limit = tl.maximum(limit, top_p * mass)  # the first round has the largest mass
                live = tl.zeros_like(live)
                if top_p < 1:
                    if is_adjusted:
                        value = tl.load(Adjusted + candidate, cache_modifier=".cg")
                    else:
                        value = tl.load(Logits + candidate).to(tl.float32)
                    floor = tl.maximum(_key(value), floor) + 1
                    maxima = _load_maxima(Maxima, WIDTH, GROUP, PADDED_GROUPS)
                    live = _list_live_groups(_key(maxima), floor, Live)
            else:
                live = tl.where(mass < limit, 0, live)
                candidate = tl.where(mass < limit, candidate, -1)
            tl.debug_barrier()  # all threads must have read this round's sums before the next overwrites them

            running = (live > 0) & (launches_left == 0)
            split = tl.zeros_like(split)
            splits = split + 1
            tl.store(Tokens + row, candidate)
            tl.store(Progress + _LIVE, live)
            tl.store(Progress + _FLOOR, floor)
            tl.store(Progress + _LIMIT, limit.to(tl.int32, bitcast=True))
            if penalized & (live == 0):
                tl.atomic_add(History + slot * WIDTH + candidate, 1, sem="relaxed")


def build(problem: LogitsProblem, device: Device, tiling: Tiling | None = None) -> Run:
    tiling = tiling or Tiling()
    tiles = RowTiles(problem.width, device, tiling)
    options = tiles.options | overlapping(device)
    rounds = tiling.shared_rounds

    def run(logits: Tensor, slots: Tensor, positions: Tensor, state: SamplingState) -> Tensor:
        rows = len(logits)
        grid = rows, tiles.splits(rows)
        tokens = slots.new_empty(rows)
        adjusted = torch.empty_like(logits, dtype=torch.float32)
        maxima = adjusted.new_empty((rows, tiles.padded_groups))
        live = slots.new_empty((rows, tiles.padded_groups))
        progress = slots.new_empty((rows, _PROGRESS.value))
        masses = adjusted.new_empty((rows, tiles.padded_tiles))
        scores = torch.empty_like(masses)
        winners = slots.new_empty((rows, tiles.padded_tiles))
        arrivals = arrival_counters(logits.device)
        shared = tokens, adjusted, maxima, live, progress
        # A fused multiply-add would round a penalty differently from the reference, and could break a tie.
        _prepare[grid](logits, slots, positions, *state, *shared, arrivals, **options, enable_fp_fusion=False)
        for launches_left in reversed(range(rounds)):
            _race[grid](
                logits,
                slots,
                positions,
                state.settings,
                state.history,
                *shared,
                masses,
                scores,
                winners,
                arrivals,
                launches_left,
                PTX=device.vendor == "nvidia",
                **options,
            )
        return tokens

    return run
