"""qk-norm, rope and the cache write in one Triton launch."""

import triton
import triton.language as tl
from torch import Tensor

from eightfold.dispatch import Device, Run
from eightfold.kernels.fp8 import cdiv, next_power_of_two
from eightfold.kernels.paged import KVCache
from eightfold.kernels.rope import QKNorm, RopeProblem

_HEADS_PER_PROGRAM = 16


@triton.jit
def _rope_cache(
    QKV: tl.tensor,
    CosSin: tl.tensor,
    Positions: tl.tensor,
    Slots: tl.tensor,
    Q: tl.tensor,
    Keys: tl.tensor,
    Values: tl.tensor,
    QWeight: tl.tensor,
    KWeight: tl.tensor,
    eps: float,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_HALF: tl.constexpr,
) -> None:
    """A program takes some of one token's heads, be they q, k or v, as two halves that turn together."""
    HALF: tl.constexpr = SIZE // 2
    ALL_HEADS: tl.constexpr = HEADS + 2 * KV_HEADS
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS))[:, None]
    pair = tl.arange(0, TILE_HALF)[None, :]
    is_q, is_v, in_half = head < HEADS, head >= HEADS + KV_HEADS, pair < HALF
    inside = (head < ALL_HEADS) & in_half

    Source = QKV + (token * ALL_HEADS + head) * SIZE + pair
    raw_low = tl.load(Source, mask=inside, other=0.0)
    raw_high = tl.load(Source + HALF, mask=inside, other=0.0)
    Angles = CosSin + tl.load(Positions + token).to(tl.int64) * SIZE + pair
    cos, sin = tl.load(Angles, mask=in_half), tl.load(Angles + HALF, mask=in_half)
    slot = tl.load(Slots + token).to(tl.int64)

    low, high = raw_low.to(tl.float32), raw_high.to(tl.float32)
    if QWeight is not None:
        shrink = tl.rsqrt(tl.sum(low * low + high * high, axis=1) / SIZE + eps)[:, None]
        low *= shrink * _norm_weight(QWeight, KWeight, pair, is_q, in_half)
        high *= shrink * _norm_weight(QWeight, KWeight, pair + HALF, is_q, in_half)
    turned_low, turned_high = low * cos - high * sin, high * cos + low * sin

    _store_halves(Q + (token * HEADS + head) * SIZE + pair, turned_low, turned_high, inside & is_q, HALF)
    cached = inside & ~is_q & (slot >= 0)
    key = (slot * KV_HEADS + head - HEADS) * SIZE + pair
    _store_halves(Keys + key, turned_low, turned_high, cached & ~is_v, HALF)
    _store_halves(Values + key - KV_HEADS * SIZE, raw_low, raw_high, cached & is_v, HALF)


@triton.jit
def _norm_weight(
    QWeight: tl.tensor, KWeight: tl.tensor, index: tl.tensor, is_q: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    weight = tl.where(is_q, tl.load(QWeight + index, mask=mask), tl.load(KWeight + index, mask=mask))
    return weight.to(tl.float32)


@triton.jit
def _store_halves(
    Target: tl.tensor, low: tl.tensor, high: tl.tensor, mask: tl.tensor, HALF: tl.constexpr
) -> None:
    tl.store(Target, low, mask=mask)
    tl.store(Target + HALF, high, mask=mask)


def build(problem: RopeProblem, device: Device) -> Run:
    heads, kv_heads, size = problem.heads, problem.kv_heads, problem.head_size
    programs = cdiv(heads + 2 * kv_heads, _HEADS_PER_PROGRAM)
    shape = heads, kv_heads, size, _HEADS_PER_PROGRAM, next_power_of_two(size // 2)

    def run(
        qkv: Tensor, cos_sin: Tensor, positions: Tensor, slots: Tensor, cache: KVCache, norm: QKNorm | None
    ) -> Tensor:
        q = qkv.new_empty((len(qkv), heads, size))
        weights = norm or (None, None, 0.0)
        _rope_cache[len(qkv), programs](
            qkv, cos_sin, positions, slots, q, *cache, *weights, *shape, **device.triton_options
        )
        return q

    return run
