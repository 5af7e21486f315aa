"""QK-norm, rope and the cache write in one Triton launch."""

import triton
import triton.language as tl
from torch import Tensor

from eightfold.dispatch import Device, Run
from eightfold.kernels.attention.kv_cache import KVCache
from eightfold.kernels.attention.rope.op import QKNorm, RopeProblem, Rotation, Temperature
from eightfold.kernels.common.fp8 import cdiv, next_power_of_two
from eightfold.kernels.common.triton import (
    cache_arguments,
    for_any_tensor_size,
    overlapping,
    pdl_wait,
    store_cached,
)

_HEADS_PER_PROGRAM = 16


@for_any_tensor_size
@triton.jit(do_not_specialize=["period"])
def _rope_cache(
    QKV: tl.tensor,
    CosSin: tl.tensor,
    Positions: tl.tensor,
    Slots: tl.tensor,
    Q: tl.tensor,
    Keys: tl.tensor,
    Values: tl.tensor,
    Scales: tl.tensor,
    QWeight: tl.tensor,
    KWeight: tl.tensor,
    eps: float,
    gain: tl.tensor,
    period: int,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROTARY_SIZE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    POSITION_OFFSET: tl.constexpr,
    ALL_HEADS: tl.constexpr,
    SOURCE_HEADS: tl.constexpr,
    VALUE_NORM: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_HALF: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Each program handles some of one token's q, k and v heads. Rope rotates the pairs (`low`, `high`).

    With partial rope, the rest of a head is paired up too, and turned by an angle of 0.
    It writes ALL_HEADS heads. If QKV has fewer, which is SOURCE_HEADS, the value heads read the key heads.
    """
    HALF: tl.constexpr = SIZE // 2
    ROTARY_PAIRS: tl.constexpr = ROTARY_SIZE // 2
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS))[:, None]
    pair = tl.arange(0, TILE_HALF)[None, :]
    if INTERLEAVED:
        dim = 2 * pair
        to_partner = 1
    elif ROTARY_SIZE == SIZE:
        dim = pair
        to_partner = HALF
    else:
        dim = tl.where(pair < ROTARY_PAIRS, pair, pair + ROTARY_PAIRS)
        to_partner = tl.where(pair < ROTARY_PAIRS, ROTARY_PAIRS, HALF - ROTARY_PAIRS)
    is_q = head < HEADS
    is_v = head >= HEADS + KV_HEADS
    in_half = pair < HALF
    inside = (head < ALL_HEADS) & in_half

    if QWeight is not None:
        low_weight = _norm_weight(QWeight, KWeight, dim, is_q, in_half)
        high_weight = _norm_weight(QWeight, KWeight, dim + to_partner, is_q, in_half)
    position = tl.load(Positions + token)
    slot = tl.load(Slots + token).to(tl.int64)
    if CosSin is not None:  # before the wait, because these two dependent loads do not need qkv
        Angles = CosSin + position.to(tl.int64) * ROTARY_SIZE + pair
        if ROTARY_SIZE == SIZE:
            cos = tl.load(Angles, mask=in_half)
            sin = tl.load(Angles + HALF, mask=in_half)
        else:
            cos = tl.load(Angles, mask=pair < ROTARY_PAIRS, other=1.0)
            sin = tl.load(Angles + ROTARY_PAIRS, mask=pair < ROTARY_PAIRS, other=0.0)
    kv_head = head - HEADS  # counts the key heads and then the value heads, as Scales does
    is_kv = ~is_q & (head < ALL_HEADS)
    scale = None if Scales is None else tl.load(Scales + kv_head, mask=is_kv, other=1.0)

    pdl_wait(OVERLAP)
    source_head = head if SOURCE_HEADS == ALL_HEADS else tl.where(is_v, head - KV_HEADS, head)
    Source = QKV + (token * SOURCE_HEADS + source_head) * SIZE + dim
    raw_low = tl.load(Source, mask=inside, other=0.0).to(tl.float32)
    raw_high = tl.load(Source + to_partner, mask=inside, other=0.0).to(tl.float32)

    low = raw_low
    high = raw_high
    if QWeight is not None:
        inverse_rms = tl.rsqrt(tl.sum(low * low + high * high, axis=1) / SIZE + eps)[:, None]
        low *= inverse_rms * low_weight
        high *= inverse_rms * high_weight
        if VALUE_NORM:
            raw_low *= inverse_rms
            raw_high *= inverse_rms
    if CosSin is not None:
        low, high = low * cos - high * sin, high * cos + low * sin

    temperature = 1.0
    if gain is not None:
        temperature = 1.0 + gain * tl.log(1.0 + ((position + POSITION_OFFSET) // period).to(tl.float32))
    Q += (token * HEADS + head) * SIZE + dim
    tl.store(Q, low * temperature, mask=inside & is_q)
    tl.store(Q + to_partner, high * temperature, mask=inside & is_q)

    cached = is_kv & in_half & (slot >= 0)
    Keys += (slot * KV_HEADS + kv_head) * SIZE + dim
    store_cached(Keys, low, scale, cached & ~is_v)
    store_cached(Keys + to_partner, high, scale, cached & ~is_v)
    Values += (slot * KV_HEADS + kv_head - KV_HEADS) * SIZE + dim
    store_cached(Values, raw_low, scale, cached & is_v)
    store_cached(Values + to_partner, raw_high, scale, cached & is_v)


@triton.jit
def _norm_weight(
    QWeight: tl.tensor, KWeight: tl.tensor, index: tl.tensor, is_q: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    weight = tl.where(is_q, tl.load(QWeight + index, mask=mask), tl.load(KWeight + index, mask=mask))
    return weight.to(tl.float32)


def build(problem: RopeProblem, device: Device) -> Run:
    heads = problem.heads
    kv_heads = problem.kv_heads
    size = problem.head_size
    all_heads = heads if problem.projections == "q" else heads + 2 * kv_heads
    tile_heads = _HEADS_PER_PROGRAM if size <= 256 else _HEADS_PER_PROGRAM // 4  # or registers would spill
    programs = cdiv(all_heads, tile_heads)
    shape = {
        "HEADS": heads,
        "KV_HEADS": kv_heads,
        "SIZE": size,
        "ROTARY_SIZE": problem.rotary_size or size,
        "INTERLEAVED": problem.rope == "interleaved",
        "POSITION_OFFSET": 0 if problem.zero_based_temperature else 1,
        "ALL_HEADS": all_heads,
        "SOURCE_HEADS": problem.projected_heads,
        "VALUE_NORM": problem.value_norm,
        "TILE_HEADS": tile_heads,
        "TILE_HALF": next_power_of_two(size // 2),
    }

    def run(
        qkv: Tensor,
        rotation: Rotation | None,
        positions: Tensor,
        slots: Tensor,
        cache: KVCache,
        norm: QKNorm | None,
        temperature: Temperature | None = None,
        *_: object,
    ) -> Tensor:
        q = qkv.new_empty((len(qkv), heads, size))
        _rope_cache[len(qkv), programs](
            qkv,
            rotation.cos_sin if rotation else None,
            positions,
            slots,
            q,
            *cache_arguments(cache, device, writing=True),
            *(norm or (None, None, 0.0)),
            *(temperature or (None, 0)),
            **shape,
            num_warps=2,  # so each thread uses the angles and norm weights that it loads for two heads
            **overlapping(device),
        )
        return q

    return run
