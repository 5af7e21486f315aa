"""Causal attention over the paged cache, for any mix of prefill and decode."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import accumulate, cycle
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from eightfold.dispatch import Device, Draw, Kernel, Op, build_from
from eightfold.kernels.attention.kv_cache import PAGE_SIZE, AttentionShape, KVCache, PagedBatch
from eightfold.kernels.common.contracts import rounding_tolerance, triton_objections
from eightfold.kernels.common.fp8 import GROUP, Quantized, cdiv, next_power_of_two, quantize
from eightfold.kernels.rowwise.op import then_quantize
from eightfold.kernels.vendors.kernels import FLASHINFER_ATTENTION

_ROWS_AT_ONCE = 8192  # queries times heads; it bounds the reference's score matrix
_LARGEST_HEAD = 512
_LARGEST_BESIDE_LATENT = 256
_LARGEST_LATENT = 512
_SM90_MAX_QUERIES_PER_KV = 16
_VERIFIED_ROWS = (3, 4, 2, 2, 1, 6)  # of a trial's sequences, so that they start at odd and even rows
_FARTHEST_BORDER = 16_384  # the farthest boundary of an attention chunk or a window that a trial tests


@dataclass(frozen=True, kw_only=True)
class AttentionProblem(AttentionShape):
    decode_only: bool  # every sequence, padding too, owns exactly one row
    chunk: int | None = None
    window: int | None = None  # never together with `chunk`
    sinks: bool = False
    # In decode, a hint: neighbours often have the same pages and one more key each, as in a verify step.
    shared_pages: bool = False

    def describe(self) -> str:
        chunks = f", chunks of {self.chunk}" if self.chunk else ""
        window = f", window of {self.window}" if self.window else ""
        sinks = ", sinks" if self.sinks else ""
        step = ", verify" if self.shared_pages else ", decode" if self.decode_only else ", mixed"
        return super().describe() + chunks + window + sinks + step

    def private_features(self) -> list[str]:
        features = {"a sliding window": self.window, "attention sinks": self.sinks}
        return [name for name, present in features.items() if present]

    def last_arguments(self, sinks: Tensor | None) -> tuple[Any, ...]:
        """Those after `scale`. A registered kernel takes only `chunk`, so unused others are not passed."""
        return (self.chunk, self.window, sinks) if self.private_features() else (self.chunk,)


def first_visible(position: int, chunk: int | None, window: int | None) -> int:
    """The position of the earliest key that a query at `position` sees."""
    if window:
        return max(position + 1 - window, 0)
    return position // chunk * chunk if chunk else 0


def attention(
    q: Tensor,
    cache: KVCache,
    batch: PagedBatch,
    scale: float,
    chunk: int | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """`q` is contiguous [M, heads, head size]. Returns [M, heads * head size], zero in padding rows.

    With a `chunk`, a query sees only keys whose `position // chunk` equals its own. With a `window`, it sees
    that many keys, its own included. Pages that no query sees are not read, and neither are their numbers.
    `sinks`, float32 [heads], gives each head's softmax one more logit. It is not scaled, and has no value.
    """
    return attend_each_sequence(q, cache.read, cache.values.shape[-1], batch, scale, chunk, window, sinks)


def attention_quantize(
    q: Tensor,
    cache: KVCache,
    batch: PagedBatch,
    scale: float,
    chunk: int | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Quantized:
    return quantize(attention(q, cache, batch, scale, chunk, window, sinks))


def attend_each_sequence(
    q: Tensor,
    read: Callable[[Tensor], tuple[Tensor, Tensor]],
    value_size: int,
    batch: PagedBatch,
    scale: float,
    chunk: int | None,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attention, one sequence at a time. `read` returns the keys and values of a list of pages."""
    out = q.new_zeros((*q.shape[:2], value_size))
    starts = batch.query_start.tolist()
    lengths = batch.lengths.tolist()
    page_starts = batch.page_start.tolist()
    for row, stop, length, first_page in zip(starts, starts[1:], lengths, page_starts, strict=False):
        if length == 0 or row == stop:
            continue
        unseen_pages = first_visible(length - (stop - row), chunk, window) // PAGE_SIZE
        unseen = unseen_pages * PAGE_SIZE
        keys, values = read(batch.pages[first_page + unseen_pages : first_page + cdiv(length, PAGE_SIZE)])
        while row < stop:
            position = length - (stop - row)
            span = chunk or length
            count = min(stop - row, cdiv(_ROWS_AT_ONCE, q.shape[1]), span - position % span)
            rows = slice(row, row + count)
            seen = slice(first_visible(position, chunk, window) - unseen, position + count - unseen)
            out[rows] = _attend(q[rows].float(), keys[seen], values[seen], scale, window, sinks)
            row += count
    return out.flatten(1)


def _attend(
    q: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None, sinks: Tensor | None
) -> Tensor:
    """All three are [tokens, heads, size]; the queries are the last of the keys' tokens."""
    tokens = len(q)
    kv_heads = keys.shape[1]
    visible = None
    if tokens > 1:
        visible = torch.ones(tokens, len(keys), dtype=torch.bool, device=q.device).tril(len(keys) - tokens)
        if window:
            visible = visible.triu(len(keys) - tokens + 1 - window)
        visible = visible.repeat(q.shape[1] // kv_heads, 1)

    # Query heads that share a KV head become extra query rows, so that the keys are not copied for each.
    def by_kv_head(heads: Tensor) -> Tensor:
        return heads.transpose(0, 1).reshape(1, kv_heads, -1, heads.shape[2])

    q, keys, values = map(by_kv_head, (q, keys, values))
    if sinks is None:
        out = F.scaled_dot_product_attention(q, keys, values, visible, scale=scale)
    else:
        scores = q @ keys.mT * scale
        if visible is not None:
            scores.masked_fill_(~visible, -torch.inf)
        row_sinks = by_kv_head(sinks[None, :, None].expand(tokens, -1, 1))
        out = torch.cat([scores, row_sinks], dim=-1).softmax(-1)[..., :-1] @ values
    return out.reshape(-1, tokens, out.shape[3]).transpose(0, 1)


def make_inputs(problem: AttentionProblem, tokens: int, _: bool, draw: Draw) -> tuple[Any, ...]:
    if problem.shared_pages:
        return _verify_inputs(problem, tokens, draw)
    return inputs_for(problem, awkward_sequences(problem, tokens), draw)


def _verify_inputs(problem: AttentionProblem, tokens: int, draw: Draw) -> tuple[Any, ...]:
    """Sequences of a few queries, with each query listed as a sequence of its own."""
    sequences: list[tuple[int, int]] = []
    rows_left = tokens
    for wanted, (_, length) in zip(cycle(_VERIFIED_ROWS), awkward_sequences(problem, tokens)):
        if queries := min(wanted, rows_left):
            sequences.append((queries, max(length, queries) if length else 0))
            rows_left -= queries
    q, cache, batch, *rest = inputs_for(problem, sequences, draw)

    def tensor(values: Iterable[int]) -> Tensor:
        return torch.tensor(list(values), dtype=torch.int32, device=draw.device)

    owners = [index for index, (queries, _) in enumerate(sequences) for _ in range(queries)]
    lengths = [max(length - later, 0) for queries, length in sequences for later in reversed(range(queries))]
    page_start = batch.page_start.index_select(0, tensor(owners))
    return q, cache, PagedBatch(tensor(range(tokens + 1)), tensor(lengths), page_start, batch.pages), *rest


def awkward_sequences(problem: AttentionProblem, tokens: int) -> list[tuple[int, int]]:
    """(queries, length) pairs that cover the edge cases.

    They include a sequence long enough to split, lengths at page, chunk and window boundaries, a new
    prompt, a resumed one, and padding.
    """
    border = min(problem.chunk or problem.window or 0, _FARTHEST_BORDER)
    lengths = (border + 700, border + 1, border or PAGE_SIZE + 1, 0, PAGE_SIZE, 129)
    if problem.decode_only:
        return [(1, lengths[row] if row < len(lengths) else row * 7 % 50) for row in range(tokens)]
    decodes = [(1, length) for length in lengths[: min(tokens // 4, 3)]]
    padding = tokens // 8
    fresh = (tokens - len(decodes) - padding) // 3
    resumed = tokens - len(decodes) - padding - fresh
    return [
        (resumed, resumed + max(150, border - resumed // 2)),
        *decodes,
        (fresh, fresh),
        (padding, 0),
        (0, 0),
    ]


def inputs_for(problem: AttentionProblem, sequences: list[tuple[int, int]], draw: Draw) -> tuple[Any, ...]:
    """Arguments for these (queries, length) pairs, with pages shuffled and NaN in every unused slot.

    A slot that has left a sliding window counts as unused.
    """
    device = draw.device
    query_start = [0, *accumulate(queries for queries, _ in sequences)]
    page_start = [0, *accumulate(cdiv(length, PAGE_SIZE) for _, length in sequences)]
    pages = draw.permutation(page_start[-1] + 1)
    cache = problem.stale_cache(len(pages), draw)
    if device.type != "meta":
        spans = []
        for first_page, (queries, length) in zip(page_start, sequences, strict=False):
            first = first_visible(length - queries, None, problem.window)
            spans.append(first_page * PAGE_SIZE + torch.arange(first, length))
        used = torch.cat(spans).to(device)
        slots = pages[used // PAGE_SIZE] * PAGE_SIZE + used % PAGE_SIZE
        keys = draw.normal(len(used), *cache.keys.shape[2:])
        values = draw.normal(len(used), *cache.values.shape[2:])
        cache.write(slots, 1.3 * keys, 0.7 * values)

    batch = PagedBatch(
        query_start=torch.tensor(query_start, dtype=torch.int32, device=device),
        lengths=torch.tensor([length for _, length in sequences], dtype=torch.int32, device=device),
        page_start=torch.tensor(page_start[:-1], dtype=torch.int32, device=device),
        pages=pages,
    )
    scale = 1.2 * (problem.head_size + problem.latent) ** -0.5
    q = draw.normal(query_start[-1], problem.heads, problem.head_size).to(problem.dtype)
    if problem.latent:
        q_latent = draw.normal(query_start[-1], problem.heads, problem.latent).to(problem.dtype)
        return q, q_latent, cache, batch, scale
    # Sinks this large take a noticeable share even from hundreds of keys.
    sinks = draw.uniform(1, 7, problem.heads) if problem.sinks else None
    return q, cache, batch, scale, *problem.last_arguments(sinks)


def triton_attention_objections(problem: AttentionProblem, device: Device) -> list[str]:
    objections = triton_objections(problem, device)
    largest_head = _LARGEST_BESIDE_LATENT if problem.latent else _LARGEST_HEAD
    if problem.head_size > largest_head or problem.latent > _LARGEST_LATENT:
        objections.append("heads this large do not fit in registers")
    return objections


def _quantizing_objections(problem: AttentionProblem, device: Device) -> list[str]:
    return triton_attention_objections(problem, device) + _group_objections(problem)


def _group_objections(problem: AttentionProblem) -> list[str]:
    size = problem.head_size
    is_padded = size != max(next_power_of_two(size), 16)
    width_per_kv_head = problem.heads // problem.kv_heads * size
    if is_padded or width_per_kv_head % GROUP:
        return [f"a program's heads are not whole groups of {GROUP}"]
    return []


def hopper_objections(problem: AttentionProblem, device: Device, shape_objections: list[str]) -> list[str]:
    if device.capability != 90:
        return ["for sm_90 only"]
    if problem.dtype.itemsize != 2:
        return ["for 16-bit activations only", *shape_objections]
    return shape_objections


def sm90_objections(problem: AttentionProblem, device: Device) -> list[str]:
    objections = []
    if problem.fp8_cache and problem.head_size < 128:
        objections.append("reads an FP8 cache only with heads of 128 or 256")
    if problem.head_size not in (64, 128, 256):
        objections.append("for heads of 64, 128 or 256 only")
    if problem.heads > _SM90_MAX_QUERIES_PER_KV * problem.kv_heads:
        objections.append(f"at most {_SM90_MAX_QUERIES_PER_KV} heads may share a KV head")
    return hopper_objections(problem, device, objections)


def sm90_quantizing_objections(problem: AttentionProblem, device: Device) -> list[str]:
    return sm90_objections(problem, device) or _group_objections(problem)


ATTENTION = Op(
    name="attention",
    reference=attention,
    make_inputs=make_inputs,
    tolerance=rounding_tolerance(4),  # probabilities are rounded to 16 bits before they multiply the values
    kernels=(
        Kernel("cuda_sm90", sm90_objections, build_from("eightfold.kernels.attention.sm90.launch")),
        FLASHINFER_ATTENTION,
        Kernel("triton", triton_attention_objections, build_from("eightfold.kernels.attention.triton")),
    ),
    reference_capturable=False,
)

ATTENTION_QUANTIZE = then_quantize(
    ATTENTION,
    attention_quantize,
    Kernel(
        "cuda_sm90",
        sm90_quantizing_objections,
        build_from("eightfold.kernels.attention.sm90.launch", "build_quantizing"),
    ),
    Kernel(
        "triton", _quantizing_objections, build_from("eightfold.kernels.attention.triton", "build_quantizing")
    ),
    sums_may_cancel=True,
)
