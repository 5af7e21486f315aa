"""MLA's norms, rope and cache write in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from eightfold.dispatch import Device, Run
from eightfold.kernels.attention.kv_cache import KVCache
from eightfold.kernels.attention.rope.op import Rotation
from eightfold.kernels.common.fp8 import cdiv, next_power_of_two
from eightfold.kernels.common.triton import (
    cache_arguments,
    for_any_tensor_size,
    overlapping,
    pdl_wait,
    store_cached,
)
from eightfold.kernels.mla.op import MLAProblem, batched_gemm

_HEADS_PER_PROGRAM = 16


@triton.jit
def _normed(X: tl.tensor, Weight: tl.tensor, column: tl.tensor, eps: float, WIDTH: tl.constexpr) -> tl.tensor:
    x = tl.load(X + column, mask=column < WIDTH, other=0.0).to(tl.float32)
    if Weight is not None:
        weight = tl.load(Weight + column, mask=column < WIDTH).to(tl.float32)
        x *= tl.rsqrt(tl.sum(x * x, axis=0) / WIDTH + eps) * weight
    return x


@triton.jit
def _rope(
    Source: tl.tensor,
    Target: tl.tensor,
    Angles: tl.tensor,
    scale: tl.tensor,
    live: tl.tensor,
    ROTARY: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    """Applies rope to each row of `Source`, and stores it in the same row of `Target`."""
    HALF: tl.constexpr = ROTARY // 2
    PARTNER: tl.constexpr = 1 if INTERLEAVED else HALF
    pair = tl.arange(0, PAIRS)[None, :]
    dim = 2 * pair if INTERLEAVED else pair
    inside = live & (pair < HALF)
    low = tl.load(Source + dim, mask=inside, other=0.0).to(tl.float32)
    high = tl.load(Source + dim + PARTNER, mask=inside, other=0.0).to(tl.float32)
    cos = tl.load(Angles + pair, mask=pair < HALF)
    sin = tl.load(Angles + HALF + pair, mask=pair < HALF)
    store_cached(Target + dim, low * cos - high * sin, scale, inside)
    store_cached(Target + dim + PARTNER, high * cos + low * sin, scale, inside)


@for_any_tensor_size
@triton.jit
def _cache(
    Compressed: tl.tensor,
    CosSin: tl.tensor,
    Positions: tl.tensor,
    Slots: tl.tensor,
    Keys: tl.tensor,
    Latents: tl.tensor,
    Scales: tl.tensor,
    QueryNorm: tl.tensor,
    LatentNorm: tl.tensor,
    Query: tl.tensor,
    eps: float,
    QUERY: tl.constexpr,
    QUERY_COLUMNS: tl.constexpr,
    LATENT: tl.constexpr,
    LATENT_COLUMNS: tl.constexpr,
    ROTARY: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    pdl_wait(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    Compressed += token * (QUERY + LATENT + ROTARY)
    column = tl.arange(0, QUERY_COLUMNS)
    query = _normed(Compressed, QueryNorm, column, eps, QUERY)
    tl.store(Query + token * QUERY + column, query, mask=column < QUERY)

    slot = tl.load(Slots + token).to(tl.int64)
    scale = None if Scales is None else tl.load(Scales)
    dim = tl.arange(0, LATENT_COLUMNS)
    latent = _normed(Compressed + QUERY, LatentNorm, dim, eps, LATENT)
    store_cached(Latents + slot * LATENT + dim, latent, scale, (dim < LATENT) & (slot >= 0))
    Angles = CosSin + tl.load(Positions + token).to(tl.int64) * ROTARY
    _rope(
        Compressed + QUERY + LATENT,
        Keys + slot * ROTARY,
        Angles,
        scale,
        slot >= 0,
        ROTARY,
        PAIRS,
        INTERLEAVED,
    )


@for_any_tensor_size
@triton.jit
def _turn_queries(
    Q: tl.tensor,
    CosSin: tl.tensor,
    Positions: tl.tensor,
    Out: tl.tensor,
    HEADS: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    NOPE: tl.constexpr,
    ROTARY: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    pdl_wait(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS))[:, None]
    row = token * HEADS + head
    Angles = CosSin + tl.load(Positions + token).to(tl.int64) * ROTARY
    Q += row * (NOPE + ROTARY) + NOPE
    _rope(Q, Out + row * ROTARY, Angles, None, head < HEADS, ROTARY, PAIRS, INTERLEAVED)


def _rope_constants(problem: MLAProblem) -> dict[str, int]:
    return {
        "ROTARY": problem.head_size,
        "PAIRS": next_power_of_two(problem.head_size // 2),
        "INTERLEAVED": problem.interleaved,
    }


def build_cache(problem: MLAProblem, device: Device) -> Run:
    width = problem.query_width
    latent = problem.latent
    shape = {
        "QUERY": width,
        "QUERY_COLUMNS": next_power_of_two(width),
        "LATENT": latent,
        "LATENT_COLUMNS": next_power_of_two(latent),
        **_rope_constants(problem),
    }

    def run(
        compressed: Tensor,
        rotation: Rotation,
        positions: Tensor,
        slots: Tensor,
        cache: KVCache,
        query_norm: Tensor | None,
        latent_norm: Tensor,
        eps: float,
    ) -> Tensor:
        query = compressed.new_empty((len(compressed), width))
        _cache[(len(compressed),)](
            compressed,
            rotation.cos_sin,
            positions,
            slots,
            *cache_arguments(cache, device, writing=True),
            query_norm,
            latent_norm,
            query,
            eps,
            **shape,
            **overlapping(device),
        )
        return query

    return run


def build_query(problem: MLAProblem, device: Device) -> Run:
    heads = problem.heads
    nope_size = problem.qk_nope_head_dim
    shape = {"HEADS": heads, "TILE_HEADS": _HEADS_PER_PROGRAM, "NOPE": nope_size, **_rope_constants(problem)}

    def run(q: Tensor, weight: Tensor, rotation: Rotation, positions: Tensor) -> tuple[Tensor, Tensor]:
        rotary = q.new_empty((len(q), heads, problem.head_size))
        _turn_queries[len(q), cdiv(heads, _HEADS_PER_PROGRAM)](
            q, rotation.cos_sin, positions, rotary, **shape, **overlapping(device)
        )
        q_nope = q.unflatten(1, (heads, -1))[..., :nope_size]
        return rotary, batched_gemm(q_nope, weight)

    return run
