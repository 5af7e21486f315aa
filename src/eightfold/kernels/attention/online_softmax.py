"""Online softmax, shared by the Triton attention kernels.

Its state is `(out, best, total)`: the weighted sum of values, the maximum score, and the sum of weights.
"""

import math

import triton
import triton.language as tl

from eightfold.kernels.attention import kv_cache
from eightfold.kernels.common.triton import FP8_MAX, GROUP, decode, quantize_groups

PAGE_SIZE = tl.constexpr(kv_cache.PAGE_SIZE)
_LOG2_E = tl.constexpr(math.log2(math.e))


def _widen_ptx(selector: int) -> tl.constexpr:
    """PTX that picks two of four e4m3 codes with a `prmt` selector, and converts them to float16."""
    return tl.constexpr(
        f"{{ .reg .b32 both; .reg .b16 low, high; prmt.b32 both, $1, 0, {selector:#x};"
        "mov.b32 {low, high}, both; cvt.rn.f16x2.e4m3x2 $0, low; }"
    )


_EVEN_OF_PAIRS = _widen_ptx(0x20)  # codes 0 and 2
_ODD_OF_PAIRS = _widen_ptx(0x31)  # codes 1 and 3


@triton.jit
def initial_state(ROWS: tl.constexpr, DIMS: tl.constexpr) -> tl.tuple:
    # Finite, because a row's whole first tile may be masked, and -inf minus -inf is NaN.
    best = tl.full((ROWS,), -1e30, tl.float32)
    return tl.zeros((ROWS, DIMS), tl.float32), best, tl.zeros((ROWS,), tl.float32)


@triton.jit
def load_queries(
    Q: tl.tensor, head: tl.tensor, live: tl.tensor, Keys: tl.tensor, SIZE: tl.constexpr, DIMS: tl.constexpr
) -> tl.tensor:
    """Loads in the dots' dtype. With an e4m3 cache that is float16, as codes widen to it cheaply."""
    dim = tl.arange(0, DIMS)[None, :]
    q = tl.load(Q + head[:, None] * SIZE + dim, mask=live[:, None] & (dim < SIZE), other=0.0)
    if (Keys.dtype.element_ty != q.dtype) & (q.dtype == tl.bfloat16):
        q = q.to(tl.float32).to(tl.float16)
    return q


@triton.jit
def _load_cached(
    Part: tl.tensor,
    row: tl.tensor,
    written: tl.tensor,
    dtype: tl.constexpr,
    SIZE: tl.constexpr,
    DIMS: tl.constexpr,
    PTX: tl.constexpr,
) -> tl.tensor:
    dim = tl.arange(0, DIMS)[None, :]
    # Masking scores is not enough: an unused slot may hold NaN, and 0 x NaN is NaN.
    readable = dim < SIZE if written is None else written[:, None] & (dim < SIZE)
    values = tl.load(Part + row[:, None] * SIZE + dim, mask=readable, other=0.0)
    if values.dtype == tl.uint8:
        values = decode(values, dtype, PTX)
        values = tl.where(tl.abs(values) > FP8_MAX, float("nan"), values)  # an overflow must reach the logits
    return values.to(dtype)


@triton.jit
def attend(
    state: tl.tuple,
    q: tl.tensor,
    q_latent: tl.tensor,
    Keys: tl.tensor,
    Values: tl.tensor,
    Pages: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    positions: tl.tensor,
    scale: float,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    V_SIZE: tl.constexpr,
    CHUNK: tl.constexpr,
    WINDOW: tl.constexpr,
    KEYS: tl.constexpr,
    PTX: tl.constexpr,
    PAIRED: tl.constexpr,
    PAGE: tl.constexpr = PAGE_SIZE,
) -> tl.tuple:
    """Adds keys `start` up to `stop` to the state. Exponentials are in base 2.

    Query row r sees keys up to positions[r], and of those only the ones in its CHUNK or its WINDOW, if set.
    If `positions` is None nothing is masked: every row sees every key, and the range must be whole tiles.

    Values must be transposed for their dot, and `ldmatrix` transposes 16-bit elements only. So PAIRED reads
    e4m3 values two dimensions at a time, and sums the even and the odd dimensions separately.
    """
    out, best, total = state
    if PAIRED:
        Pairs = Values.to(tl.pointer_type(tl.uint16))
        out, odd = tl.split(tl.reshape(out, (out.shape[0], out.shape[1] // 2, 2)))
    for first in range(start, stop, KEYS):
        key = first + tl.arange(0, KEYS)
        if positions is None:
            written = None
            page = tl.load(Pages + key // PAGE)
        else:
            written = key < stop
            page = tl.load(Pages + key // PAGE, mask=written, other=0)
        row = (page.to(tl.int64) * PAGE + key % PAGE) * KV_HEADS
        k = _load_cached(Keys, row, written, q.dtype, SIZE, q.shape[1], PTX)
        if PAIRED:
            pairs = _load_cached(Pairs, row, written, tl.uint16, V_SIZE // 2, out.shape[1], PTX)
            v = tl.inline_asm_elementwise(_EVEN_OF_PAIRS, "=r,r", [pairs], tl.float16, is_pure=True, pack=2)
            v_odd = tl.inline_asm_elementwise(
                _ODD_OF_PAIRS, "=r,r", [pairs], tl.float16, is_pure=True, pack=2
            )
        else:
            v = _load_cached(Values, row, written, q.dtype, V_SIZE, out.shape[1], PTX)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if q_latent is not None:
            scores = tl.dot(q_latent, tl.trans(v), scores, input_precision="ieee")
        scores *= scale
        if positions is not None:
            seen = key[None, :] <= positions[:, None]
            if CHUNK is not None:
                seen &= key[None, :] >= (positions // CHUNK * CHUNK)[:, None]
            if WINDOW is not None:
                seen &= key[None, :] > (positions - WINDOW)[:, None]
            scores = tl.where(seen, scores, -float("inf"))
        new_best = tl.maximum(best, tl.max(scores, axis=1))
        weights = tl.exp2(scores - new_best[:, None])
        decay = tl.exp2(best - new_best)
        total = total * decay + tl.sum(weights, axis=1)
        out = tl.dot(weights.to(v.dtype), v, out * decay[:, None], input_precision="ieee")
        if PAIRED:
            odd = tl.dot(weights.to(v.dtype), v_odd, odd * decay[:, None])
        best = new_best
    return tl.interleave(out, odd) if PAIRED else out, best, total


@triton.jit
def add_sinks(out: tl.tensor, best: tl.tensor, total: tl.tensor, sinks: tl.tensor) -> tl.tuple:
    """Adds a key to each row. Its logit is the sink, in base e, and its value is zero."""
    scores = sinks * _LOG2_E
    new_best = tl.maximum(best, scores)
    decay = tl.exp2(best - new_best)
    return out * decay[:, None], new_best, total * decay + tl.exp2(scores - new_best)


@triton.jit
def normalize(out: tl.tensor, total: tl.tensor) -> tl.tensor:
    return out / tl.where(total == 0, 1.0, total)[:, None]  # padding saw no key, and stays zero


@triton.jit
def merge(
    Parts: tl.tensor,
    PartWeights: tl.tensor,
    splits: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    DIMS: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS_AT_ONCE: tl.constexpr,
) -> tl.tensor:
    """Merges the splits' results. PartWeights holds each split's log-sum-exp in base 2, which weights it."""
    row = tl.arange(0, ROWS)
    dim = tl.arange(0, DIMS)
    out, best, total = initial_state(ROWS, DIMS)
    for first in range(0, splits, SPLITS_AT_ONCE):
        split = first + tl.arange(0, SPLITS_AT_ONCE)[:, None]
        part = split * HEADS + tl.minimum(row, HEADS - 1)[None, :]
        # ".cg" bypasses this SM's L1, which other SMs' stores do not update.
        scores = tl.load(PartWeights + part, mask=split < splits, other=-float("inf"), cache_modifier=".cg")
        stored = (split < splits)[:, :, None] & (dim < SIZE)[None, None, :]
        Part = Parts + part[:, :, None] * SIZE + dim[None, None, :]
        parts = tl.load(Part, mask=stored, other=0.0, cache_modifier=".cg")
        new_best = tl.maximum(best, tl.max(scores, axis=0))
        weights = tl.exp2(scores - new_best[None, :])
        decay = tl.exp2(best - new_best)
        out = out * decay[:, None] + tl.sum(parts * weights[:, :, None], axis=0)
        total = total * decay + tl.sum(weights, axis=0)
        best = new_best
    return normalize(out, total)


@triton.jit
def store_heads(
    Out: tl.tensor, Scale: tl.tensor, head: tl.tensor, live: tl.tensor, out: tl.tensor, SIZE: tl.constexpr
) -> None:
    """Stores row r of `out` at index head[r] of [tokens * heads], quantized unless `Scale` is None."""
    dim = tl.arange(0, out.shape[1])[None, :]
    if Scale is None:
        tl.store(Out + head[:, None] * SIZE + dim, out, mask=live[:, None] & (dim < SIZE))
    else:
        # A scale group is part of a head, or a few heads that are adjacent both in `out` and in memory.
        GROUPS: tl.constexpr = out.shape[0] * SIZE // GROUP
        if SIZE < GROUP:
            group = tl.max(
                tl.reshape(tl.where(live, head * SIZE // GROUP, -1), (GROUPS, GROUP // SIZE)), axis=1
            )
        else:
            groups = head[:, None] * (SIZE // GROUP) + tl.arange(0, SIZE // GROUP)[None, :]
            group = tl.reshape(tl.where(live[:, None], groups, -1), (GROUPS,))
        codes, scale = quantize_groups(tl.reshape(out, (GROUPS, GROUP)), Out.dtype.element_ty)
        tl.store(Scale + group, scale, mask=group >= 0)
        tl.store(Out + group[:, None] * GROUP + tl.arange(0, GROUP)[None, :], codes, mask=group[:, None] >= 0)
