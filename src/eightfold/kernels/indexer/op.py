"""The indexer's two ops: one caches a key for each token, and the other chooses each query's best tokens.

A token's score is the sum over the indexer's heads of weight * ReLU(query . key). The models also multiply it
by positive constants, which change no choice and are left out.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from eightfold.dispatch import Device, Draw, Kernel, Op, Problem, build_from
from eightfold.kernels.attention.kv_cache import PAGE_SIZE, PagedBatch, slots_in
from eightfold.kernels.attention.op import AttentionProblem, inputs_for
from eightfold.kernels.attention.rope.op import Rotation, draw_positions, draw_slots
from eightfold.kernels.attention.tiles import padded
from eightfold.kernels.common.contracts import rounding_tolerance, triton_objections
from eightfold.kernels.common.fp8 import cdiv

_DOTS_AT_ONCE = 2**24  # queries times heads times keys; it bounds the reference's memory
_NEAR_TIE = 2e-5  # of the largest score that a query could have; float32 sums in another order differ by less
_TRIAL_CONTEXT = 2**17  # so long that the kernel takes a trial's largest step in several rounds
_FEWEST_KEYS = 16  # in a tile of the kernel


@dataclass(frozen=True, kw_only=True)
class IndexProblem(Problem):
    heads: int
    head_size: int
    rotary_size: int  # rope turns so many of a head's first values
    interleaved: bool
    top_k: int

    def describe(self) -> str:
        return f"top {self.top_k} by {self.heads} heads of {self.head_size}"


class LayerNorm(NamedTuple):
    weight: Tensor  # float32, as is the bias
    bias: Tensor
    eps: float


def index_cache(
    q: Tensor,
    key: Tensor,
    norm: LayerNorm,
    rotation: Rotation,
    positions: Tensor,
    slots: Tensor,
    index_keys: Tensor,
) -> Tensor:
    """`q` is contiguous [M, heads * size] and `key` is contiguous [M, size].

    Caches the key after its norm and rope, unless its slot is -1. Returns q after rope, as [M, heads, size].
    """
    size = key.shape[1]
    normed = F.layer_norm(key.float(), (size,), *norm)
    turned = rotation.apply(normed[:, None], positions)[:, 0]
    written = slots >= 0
    index_keys.view(-1, size)[slots[written].long()] = turned[written].to(index_keys.dtype)
    return rotation.apply(q.unflatten(1, (-1, size)).float(), positions).to(q.dtype)


def index_top_k(
    q: Tensor, weights: Tensor, index_keys: Tensor, batch: PagedBatch, top_k: int, context: int
) -> PagedBatch:
    """`q` is contiguous [M, heads, size] and `weights` [M, heads]. No sequence is longer than `context`.

    Each query gets the `top_k` best of the tokens up to its own, or all of them if they are fewer. A tie goes
    to the earlier token, and a NaN counts as infinity. The result is laid out by `chosen_tokens`.
    """
    return index_top_k_given_result(None, q, weights, index_keys, batch, top_k, context)


def index_top_k_given_result(
    result: object,
    q: Tensor,
    weights: Tensor,
    index_keys: Tensor,
    batch: PagedBatch,
    top_k: int,
    context: int,
) -> PagedBatch:
    """The reference that a kernel's `result` is compared with.

    Rounding decides which of two almost equal scores wins, so more than one choice can be right. Where the
    kernel's choice for a query is right, in any order, this returns it. Elsewhere it returns `index_top_k`'s.
    """
    chosen = torch.full((len(q), top_k), -1, dtype=torch.int32, device=q.device)
    theirs = None
    if isinstance(result, PagedBatch) and result.pages.shape == (chosen.numel(),):
        theirs = result.pages.to(chosen).view_as(chosen)
    for rows, slots, keys in _runs_of_queries(index_keys, batch, q.shape[1]):
        scores = _scores(q[rows].float(), weights[rows].float(), keys)
        best = scores.argsort(dim=1, descending=True, stable=True)[:, :top_k].sort(dim=1).values
        is_visible = scores.gather(1, best) > -torch.inf
        chosen[rows, : best.shape[1]] = torch.where(is_visible, slots[best], -1)
        if theirs is not None and len(slots) > top_k:
            margin = _NEAR_TIE * _score_bound(q[rows].float(), weights[rows].float(), keys)
            is_as_good = _is_nearly_best(theirs[rows], slots, scores, margin)
            chosen[rows] = torch.where(is_as_good[:, None], theirs[rows], chosen[rows])
    return chosen_tokens(chosen)


def chosen_tokens(slots: Tensor) -> PagedBatch:
    """A batch in which each query is a sequence of its own, and a page is one cache slot.

    `slots` is int32 [M, top_k]. A row has its tokens' cache slots in the order of their positions, then -1.
    """
    rows = torch.arange(len(slots) + 1, dtype=torch.int32, device=slots.device)
    lengths = (slots >= 0).sum(1, dtype=torch.int32)
    return PagedBatch(rows, lengths, rows[:-1] * slots.shape[1], slots.flatten())


def _runs_of_queries(
    index_keys: Tensor, batch: PagedBatch, heads: int
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """A few rows of one sequence at a time, with the slots and the float32 keys that the last row sees."""
    starts = batch.query_start.tolist()
    sequences = zip(starts, starts[1:], batch.lengths.tolist(), batch.page_start.tolist(), strict=False)
    for start, stop, length, first_page in sequences:
        if length == 0:
            continue
        slots = slots_in(batch.pages[first_page:], length)
        keys = index_keys.flatten(0, 1).index_select(0, slots).float()
        count = cdiv(_DOTS_AT_ONCE, heads * length)
        for row in range(start, stop, count):
            end = min(row + count, stop)
            seen = length - (stop - end)
            yield slice(row, end), slots[:seen], keys[:seen]


def _scores(q: Tensor, weights: Tensor, keys: Tensor) -> Tensor:
    """[queries, keys]. The queries are the last tokens, and only a token that one cannot see has -inf."""
    scores = ((q @ keys.T).relu_() * weights[:, :, None]).sum(1)
    scores = scores.nan_to_num(nan=torch.finfo(scores.dtype).max)
    visible = torch.ones_like(scores, dtype=torch.bool).tril(len(keys) - len(q))
    return scores.masked_fill(~visible, -torch.inf)


def _score_bound(q: Tensor, weights: Tensor, keys: Tensor) -> Tensor:
    """An upper bound on each query's absolute scores, [queries, 1]. Their rounding errors scale with it."""
    bound: Tensor = (q.norm(dim=2) * weights.abs()).sum(1, keepdim=True) * keys.norm(dim=1).max()
    return bound.nan_to_num()


def _is_nearly_best(chosen: Tensor, slots: Tensor, scores: Tensor, margin: Tensor) -> Tensor:
    """For each row, whether it has all tokens clearly above the k-th best score, and none clearly below.

    It counts each slot's uses, since the canary's page tables name one page many times.
    """
    top_k = chosen.shape[1]
    distinct, token_places = slots.unique(return_inverse=True)

    def uses(places: Tensor, is_used: Tensor) -> Tensor:
        counts = chosen.new_zeros((len(chosen), len(distinct)))
        return counts.scatter_add_(1, places.expand_as(is_used), is_used.int())

    chosen_places = torch.searchsorted(distinct, chosen.contiguous()).clamp(max=len(distinct) - 1)
    is_known = distinct[chosen_places] == chosen
    taken = uses(chosen_places, is_known)
    threshold = scores.topk(top_k).values[:, -1:]
    required = uses(token_places, scores > threshold + margin)
    allowed = uses(token_places, (scores >= threshold - margin) & (scores > -torch.inf))
    is_nearly_best: Tensor = is_known.all(1) & ((required <= taken) & (taken <= allowed)).all(1)
    return is_nearly_best


def _as_attention(problem: IndexProblem) -> AttentionProblem:
    """The indexer's queries and keys have the shapes of attention with one KV head."""
    return AttentionProblem(
        dtype=problem.dtype, heads=problem.heads, kv_heads=1, head_size=problem.head_size, decode_only=False
    )


def _cache_inputs(problem: IndexProblem, tokens: int, _: bool, draw: Draw) -> tuple[Any, ...]:
    size = problem.head_size
    slots, cache = draw_slots(_as_attention(problem), tokens, draw)
    return (
        draw.activations(tokens, problem.heads * size, problem.dtype),
        draw.activations(tokens, size, problem.dtype) + 1,  # a mean that the norm must take away
        LayerNorm(draw.uniform(0.3, 1.7, size), draw.normal(size), eps=0.3),
        Rotation.drawn(problem.rotary_size, problem.interleaved, draw),
        draw_positions(tokens, draw),
        slots,
        cache.keys.flatten(2),
    )


def _top_k_inputs(problem: IndexProblem, tokens: int, _: bool, draw: Draw) -> tuple[Any, ...]:
    """Decodes on both sides of `top_k`, a prompt that crosses it, a new prompt, and padding."""
    top_k = problem.top_k
    lengths = (top_k + 9000, top_k + 1, top_k, PAGE_SIZE + 1)
    decodes = [(1, length) for length in lengths[: (tokens + 2) // 3]]
    padding = tokens // 8
    fresh = (tokens - len(decodes) - padding) // 3
    resumed = tokens - len(decodes) - padding - fresh
    crossing = (resumed, resumed + max(top_k - resumed // 4, 0))
    return top_k_inputs_for(problem, [crossing, *decodes, (fresh, fresh), (padding, 0), (0, 0)], draw)


def top_k_inputs_for(problem: IndexProblem, sequences: list[tuple[int, int]], draw: Draw) -> tuple[Any, ...]:
    """Arguments for these (queries, length) pairs. One row's weights are zero, so all its scores tie."""
    q, cache, batch, *_ = inputs_for(_as_attention(problem), sequences, draw)
    weights = draw.activations(len(q), problem.heads, problem.dtype)
    context = max(_TRIAL_CONTEXT, *(length for _, length in sequences))
    return q, weights, cache.keys.flatten(2), batch, problem.top_k, context


def _top_k_objections(problem: IndexProblem, device: Device) -> list[str]:
    objections = triton_objections(problem, device)
    row_bytes = padded(problem.head_size) * problem.dtype.itemsize
    if device.runs_triton and (padded(problem.heads) + _FEWEST_KEYS) * row_bytes > device.shared_memory:
        objections.append("a query's heads do not fit in shared memory")
    return objections


_KERNELS = "eightfold.kernels.indexer.triton"

INDEX_CACHE = Op(
    name="index_cache",
    reference=index_cache,
    make_inputs=_cache_inputs,
    tolerance=rounding_tolerance(2),
    kernels=(Kernel("triton", triton_objections, build_from(_KERNELS, "build_cache")),),
    reference_capturable=False,
)

INDEX_TOP_K = Op(
    name="index_top_k",
    reference=index_top_k,
    make_inputs=_top_k_inputs,
    tolerance=lambda *_: 0.0,  # its results are integers
    kernels=(Kernel("triton", _top_k_objections, build_from(_KERNELS, "build_top_k")),),
    reference_capturable=False,
    reference_given_result=index_top_k_given_result,
)
