"""Sampling in plain PyTorch. It defines the op, and serves on a CPU, so it skips what no row asks for."""

import torch
from torch import Tensor

from eightfold.kernels.sampling.op import argmax, row_blocks
from eightfold.kernels.sampling.sample.state import IS_STOP, OUTPUT_COUNT, SamplingState, Settings

# The multipliers of MurmurHash3's 32-bit finalizer, and the golden ratio's bits, as signed integers.
MIX_FIRST = 0x85EBCA6B - 2**32
MIX_SECOND = 0xC2B2AE35 - 2**32
GOLDEN = 0x9E3779B9 - 2**32
LARGEST_UNIFORM = 1 - 2**-24  # the float32 below 1
_ROUNDING = 1e-4  # the relative error allowed in a kernel's sums of weights and in its scores


def sample(logits: Tensor, slots: Tensor, positions: Tensor, state: SamplingState) -> Tensor:
    """One int32 token for each contiguous row of `logits`.

    `slots` and `positions` are int32 [rows]: the row's slot in `state`, and the position of the new token.
    The order is vLLM's: mask, bias, min_tokens, penalties, temperature, min-p, top-k, top-p. A token that
    ties with the last one kept is kept too. A row with penalties adds its token to its history, so it needs
    a slot of its own.

    The token is -1 where `argmax` gives -1, and 0 if no token is allowed.
    """
    return sample_given_result(None, logits, slots, positions, state)


def sample_given_result(
    result: Tensor | None, logits: Tensor, slots: Tensor, positions: Tensor, state: SamplingState
) -> Tensor:
    """`sample`, but with a kernel's token where rounding explains it: at top-p's border or a near tie."""
    tokens = slots.new_empty(len(logits))
    comparable = isinstance(result, Tensor) and (result.shape, result.device) == (tokens.shape, tokens.device)
    for rows in row_blocks(logits):
        claimed = result[rows] if result is not None and comparable else None
        tokens[rows] = _sample_block(logits[rows], slots[rows].long(), positions[rows], state, claimed)
    return tokens


def _sample_block(
    logits: Tensor, slots: Tensor, positions: Tensor, state: SamplingState, claimed: Tensor | None
) -> Tensor:
    settings = _settings_of(state, slots)
    values = logits.to(torch.float32, copy=True)
    is_finite = values.amax(dim=1).isfinite()
    _adjust(values, slots, positions, settings, state)
    peaks = values.amax(dim=1)
    is_finite &= peaks < torch.inf  # a penalty may overflow
    has_token = is_finite & (peaks > -torch.inf)

    tokens = torch.where(is_finite, 0, -1).int()
    is_greedy = settings.temperature[:, 0] == 0
    if len(rows := _rows_where(has_token & is_greedy)):
        tokens[rows] = argmax(_take(values, rows))
    if len(rows := _rows_where(has_token & ~is_greedy)):
        own_settings = Settings(*(_take(column, rows) for column in settings))
        own_claims = None if claimed is None else claimed[rows]
        tokens[rows] = _draw(_take(values, rows), positions[rows], own_settings, own_claims).int()
    if len(rows := _rows_where(has_token & _is_penalized(settings))):
        state.history[slots[rows], tokens[rows].long()] += 1
    return tokens


def _settings_of(state: SamplingState, slots: Tensor) -> Settings[Tensor]:
    """Columns of shape [rows, 1], in float32 and int32."""
    table = state.settings[slots]
    floats = Settings(*table.float().split(1, dim=1))
    integers = Settings(*table.nan_to_num(neginf=0).int().split(1, dim=1))
    return floats._replace(
        may_stop_at=integers.may_stop_at,
        top_k=integers.top_k,
        seed_low=integers.seed_low,
        seed_high=integers.seed_high,
    )


def _rows_where(condition: Tensor) -> Tensor:
    return condition.flatten().nonzero()[:, 0]


def _take(table: Tensor, rows: Tensor) -> Tensor:
    """Some rows, in their order. It makes no copy if they are all the rows."""
    return table if len(rows) == len(table) else table.index_select(0, rows)


def _is_penalized(settings: Settings[Tensor]) -> Tensor:
    counts_output = (settings.frequency_penalty != 0) | (settings.presence_penalty != 0)
    return (counts_output | (settings.repetition_penalty != 1))[:, 0]


def _adjust(
    values: Tensor, slots: Tensor, positions: Tensor, settings: Settings[Tensor], state: SamplingState
) -> None:
    """Applies masks, biases, min_tokens and penalties in place. A kernel must give the very same bits."""
    for row in _rows_where(settings.biased).tolist():
        values[row] += state.biases[slots[row]]
    if len(rows := _rows_where(settings.masked)):
        bits = 1 << torch.arange(8, dtype=torch.uint8, device=values.device)
        allowed = (state.masks.index_select(0, slots[rows])[:, :, None] & bits).flatten(1)
        forbidden = allowed[:, : values.shape[1]] == 0
        values.index_copy_(0, rows, _take(values, rows).masked_fill(forbidden, -torch.inf))

    bans_stops = positions < settings.may_stop_at[:, 0]
    if len(rows := _rows_where(bans_stops | _is_penalized(settings))):
        # Few tokens have a history, so only those are computed.
        history = state.history.index_select(0, slots[rows])
        places, tokens = history.nonzero(as_tuple=True)
        entries = history[places, tokens]
        owners = rows[places]
        logits = values[owners, tokens]
        factor = torch.where((entries & ~IS_STOP) != 0, settings.repetition_penalty[owners, 0], 1)
        logits = torch.where(logits > 0, logits / factor, logits * factor)
        counts = entries & OUTPUT_COUNT
        logits -= settings.frequency_penalty[owners, 0] * counts
        logits -= settings.presence_penalty[owners, 0] * (counts > 0)
        is_banned = bans_stops[owners] & ((entries & IS_STOP) != 0)
        values[owners, tokens] = logits.masked_fill(is_banned, -torch.inf)


def _draw(values: Tensor, positions: Tensor, settings: Settings[Tensor], claimed: Tensor | None) -> Tensor:
    """Gumbel-max: argmax(p / Exp(1)) samples from p."""
    peak = values.amax(dim=1, keepdim=True)
    # Weights are probabilities divided by the largest one, so no temperature can overflow them.
    weights = (values - peak).div_(settings.temperature).exp_()
    floor = _top_k_floor(values, settings.top_k).maximum(peak + settings.min_p_margin)
    top_ps = [settings.top_p]
    if claimed is not None:
        top_ps += [settings.top_p * (1 - _ROUNDING), settings.top_p * (1 + _ROUNDING)]
    floors = _top_p_floors(values, weights, floor, top_ps)

    scores = weights.div_(
        exponential_noise(settings.seed_low, settings.seed_high, positions, values.shape[1])
    )

    def best_from(floor: Tensor) -> tuple[Tensor, Tensor]:
        kept = scores.masked_fill(values < floor, 0) if floor.isfinite().any() else scores
        best, tokens = kept.max(dim=1)
        return best, tokens

    _, tokens = best_from(floors[0])
    if claimed is None:
        return tokens
    _, highest_floor, lowest_floor = floors
    claimed = claimed.long().clamp(0, values.shape[1] - 1)
    claimed_value = values.gather(1, claimed[:, None])
    best, _ = best_from(highest_floor.minimum(claimed_value))
    may_be_kept = (claimed_value >= lowest_floor)[:, 0]
    may_win = scores.gather(1, claimed[:, None])[:, 0] >= best * (1 - _ROUNDING)
    return torch.where(may_be_kept & may_win, claimed, tokens)


def _top_k_floor(values: Tensor, top_k: Tensor) -> Tensor:
    """The smallest value in each row that top-k keeps; -inf where it keeps all."""
    floor = values.new_full(top_k.shape, -torch.inf)
    if len(rows := _rows_where((top_k > 0) & (top_k < values.shape[1]))):
        ranked = _take(values, rows).topk(int(top_k[rows].max()), dim=1).values
        floor[rows] = ranked.gather(1, top_k[rows].long() - 1)
    return floor


def _top_p_floors(values: Tensor, weights: Tensor, floor: Tensor, top_ps: list[Tensor]) -> list[Tensor]:
    """`floor`, raised to the smallest value that each of `top_ps` keeps. The first one picks the rows."""
    floors = [floor.clone() for _ in top_ps]
    if not len(rows := _rows_where(top_ps[0] < 1)):
        return floors
    values = _take(values, rows)
    depth = int((values >= floor[rows]).count_nonzero(dim=1).max())
    ranked, tokens = values.topk(depth, dim=1)
    ranked_weights = _take(weights, rows).gather(1, tokens).masked_fill_(ranked < floor[rows], 0)
    mass = ranked_weights.cumsum(dim=1, dtype=torch.float64)
    for raised, top_p in zip(floors, top_ps, strict=True):
        # The last token kept is the first at which the mass reaches its share of the total.
        last = torch.searchsorted(mass, top_p[rows].clamp(max=1) * mass[:, -1:])
        raised[rows] = ranked.gather(1, last).maximum(floor[rows])
    return floors


def exponential_noise(seed_low: Tensor, seed_high: Tensor, positions: Tensor, width: int) -> Tensor:
    """float32 [rows, width] draws from Exp(1). Each is a hash of the seed, the position and the token id."""
    # Three Feistel rounds make a 64-bit key, which differs for any two seeds at one position.
    high = seed_high ^ _mix(seed_low + GOLDEN)
    low = seed_low ^ _mix(high + positions[:, None])
    high ^= _mix(low + GOLDEN)
    tokens = torch.arange(width, dtype=torch.int32, device=low.device)
    bits = _mix(_mix(tokens + low).bitwise_xor_(high)).bitwise_and_(0x7FFFFFFF)
    # The smallest noise wins, and with -log(1 - u) it comes from small u, where float32 is finest.
    uniform = bits.float().add_(0.5).mul_(2**-31).clamp_(max=LARGEST_UNIFORM)
    return uniform.neg_().log1p_().neg_()


def _mix(bits: Tensor) -> Tensor:
    """Scrambles int32 values in place. PyTorch's shift copies the sign bit, so a mask clears the copies."""
    shifted = bits >> 16
    bits.bitwise_xor_(shifted.bitwise_and_(0xFFFF)).mul_(MIX_FIRST)
    torch.bitwise_right_shift(bits, 13, out=shifted)
    bits.bitwise_xor_(shifted.bitwise_and_(0x7FFFF)).mul_(MIX_SECOND)
    torch.bitwise_right_shift(bits, 16, out=shifted)
    return bits.bitwise_xor_(shifted.bitwise_and_(0xFFFF))
