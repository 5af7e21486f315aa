"""Multi-head latent attention (MLA): the cache write, the queries, the attention itself, and its output.

Keys and values are never expanded from their latents. Instead the two halves of `kv_b_proj` are absorbed: the
key half is applied to the queries before attention, and the value half to the result after it.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from eightfold.dispatch import Device, Draw, Kernel, Op, Problem, build_from
from eightfold.kernels.attention.kv_cache import PAGE_SIZE, AttentionShape, KVCache, PagedBatch, slots_in
from eightfold.kernels.attention.op import (
    ATTENTION,
    AttentionProblem,
    attend_each_sequence,
    hopper_objections,
    inputs_for,
    triton_attention_objections,
)
from eightfold.kernels.attention.rope.op import Rotation, draw_positions, draw_slots
from eightfold.kernels.common.contracts import rounding_tolerance, triton_objections
from eightfold.kernels.common.fp8 import cdiv
from eightfold.kernels.gemm.weight import UNQUANTIZED
from eightfold.kernels.indexer.op import chosen_tokens
from eightfold.kernels.rowwise.op import rms_norm

_SLOTS_AT_ONCE = 2**15  # of all its queries together; it bounds the memory of the sparse reference


@dataclass(frozen=True, kw_only=True)
class MLAProblem(AttentionShape):
    query_width: int  # q_lora_rank, or the width of all query heads if the model has no query latent
    query_norm: bool
    qk_nope_head_dim: int  # the part of a query head that rope leaves alone
    out_size: int  # v_head_dim: the size of one output head
    interleaved: bool

    @property
    def plain_size(self) -> int:
        """The released name of `qk_nope_head_dim`, which registered kernels' objections may read."""
        return self.qk_nope_head_dim


@dataclass(frozen=True, kw_only=True)
class SparseProblem(AttentionProblem):
    top_k: int
    decode_only: bool = True  # in any step, since each query has tokens of its own

    def describe(self) -> str:
        return f"{AttentionShape.describe(self)}, top {self.top_k}"


def latent_cache(
    compressed: Tensor,
    rotation: Rotation,
    positions: Tensor,
    slots: Tensor,
    cache: KVCache,
    query_norm: Tensor | None,
    latent_norm: Tensor,
    eps: float,
) -> Tensor:
    """`compressed` is contiguous [M, query width + latent + rotary size].

    Caches the latent after its RMSNorm, and the rotary key after rope. Returns the query part, which is
    normalized if there is a `query_norm`.
    """
    latent = cache.values.shape[-1]
    rotary = cache.keys.shape[-1]
    query_width = compressed.shape[1] - latent - rotary
    query, latents, keys = torch.split(compressed, [query_width, latent, rotary], dim=1)
    keys = rotation.apply(keys[:, None], positions)
    latents = rms_norm(latents, latent_norm, eps)[:, None]
    cache.write(slots, keys, latents)
    if query_norm is None:
        return query.contiguous()
    return rms_norm(query, query_norm, eps).to(query.dtype)


def latent_query(q: Tensor, weight: Tensor, rotation: Rotation, positions: Tensor) -> tuple[Tensor, Tensor]:
    """`q` is contiguous [M, heads * (nope size + rotary size)]; `weight` is [heads, latent, nope size].

    Returns the two queries that `latent_attention` takes.
    """
    heads = q.unflatten(1, (len(weight), -1))
    nope_size = weight.shape[2]
    rotated = rotation.apply(heads[..., nope_size:], positions).to(q.dtype)
    return rotated, _by_head(heads[..., :nope_size], weight)


def latent_attention(q: Tensor, q_latent: Tensor, cache: KVCache, batch: PagedBatch, scale: float) -> Tensor:
    """Attention over an MLA cache, whose latents are both the values and a part of the keys.

    `q` [M, heads, rotary size] multiplies `cache.keys`, and `q_latent` [M, heads, latent] multiplies
    `cache.values`. Returns [M, heads * latent].
    """

    def read(pages: Tensor) -> tuple[Tensor, Tensor]:
        rotary, latents = cache.read(pages)
        return torch.cat([rotary, latents], dim=-1), latents

    queries = torch.cat([q, q_latent], dim=-1)
    return attend_each_sequence(queries, read, q_latent.shape[-1], batch, scale, None)


def sparse_latent_attention(
    q: Tensor, q_latent: Tensor, cache: KVCache, chosen: PagedBatch, scale: float
) -> Tensor:
    """`latent_attention` over each query's `chosen_tokens`. It reads no other token."""
    by_slot = KVCache(cache.keys.flatten(0, 1)[:, None], cache.values.flatten(0, 1)[:, None], cache.scales)
    out = q.new_zeros(q_latent.shape)
    slots = chosen.pages.view(len(q), -1)
    count = cdiv(_SLOTS_AT_ONCE, slots.shape[1])
    for first in range(0, len(q), count):
        rows = slice(first, first + count)
        own = slots[rows, : int(chosen.lengths[rows].max())]
        unused = (own < 0)[:, :, None]
        rotary, latents = (
            part.view(*own.shape, part.shape[-1]).masked_fill_(unused, 0)
            for part in by_slot.read(own.clamp(min=0).flatten())
        )
        scores = scale * (q[rows].float() @ rotary.mT + q_latent[rows].float() @ latents.mT)
        # Finite, so that a padding row gets the mean of its zeros and not NaN.
        out[rows] = scores.masked_fill_(unused.mT, -1e30).softmax(-1) @ latents
    return out.flatten(1)


def latent_output(attended: Tensor, weight: Tensor) -> Tensor:
    """[M, heads * latent] and a weight of [heads, out size, latent] give [M, heads * out size]."""
    return _by_head(attended.unflatten(1, (len(weight), -1)), weight).flatten(1)


def _by_head(x: Tensor, weight: Tensor) -> Tensor:
    return torch.einsum("mhk,hnk->mhn", x.float(), weight.float()).to(x.dtype).contiguous()


def batched_gemm(x: Tensor, weight: Tensor) -> Tensor:
    """[M, heads, K] and [heads, N, K] give [M, heads, N], by the vendor's library and with no copies."""
    out = x.new_empty((len(x), *weight.shape[:2]))
    torch.bmm(x.transpose(0, 1), weight.transpose(1, 2), out=out.transpose(0, 1))
    return out


def _cache_inputs(problem: MLAProblem, tokens: int, _: bool, draw: Draw) -> tuple[Any, ...]:
    dtype = problem.dtype
    query_norm = draw.uniform(0.3, 1.7, problem.query_width).to(dtype)
    latent_norm = draw.uniform(0.3, 1.7, problem.latent).to(dtype)
    return (
        draw.activations(tokens, problem.query_width + problem.latent + problem.head_size, dtype),
        Rotation.drawn(problem.head_size, problem.interleaved, draw),
        draw_positions(tokens, draw),
        *draw_slots(problem, tokens, draw),
        query_norm if problem.query_norm else None,
        latent_norm,
        0.3,
    )


def _head_weights(problem: MLAProblem, n: int, k: int, draw: Draw) -> Tensor:
    return UNQUANTIZED.draw(n, k, problem.dtype, draw, problem.heads).values.view(problem.heads, n, k)


def _query_inputs(problem: MLAProblem, tokens: int, _: bool, draw: Draw) -> tuple[Any, ...]:
    return (
        draw.activations(
            tokens, problem.heads * (problem.qk_nope_head_dim + problem.head_size), problem.dtype
        ),
        _head_weights(problem, problem.latent, problem.qk_nope_head_dim, draw),
        Rotation.drawn(problem.head_size, problem.interleaved, draw),
        draw_positions(tokens, draw),
    )


def _output_inputs(problem: MLAProblem, tokens: int, _: bool, draw: Draw) -> tuple[Any, ...]:
    attended = draw.activations(tokens, problem.heads * problem.latent, problem.dtype)
    return attended, _head_weights(problem, problem.out_size, problem.latent, draw)


def _sparse_inputs(problem: SparseProblem, tokens: int, _: bool, draw: Draw) -> tuple[Any, ...]:
    """Each query has other tokens of one sequence. Some queries have few, and some are padding."""
    top_k = problem.top_k
    length = tokens + 2 * top_k
    q, q_latent, cache, batch, scale = inputs_for(problem, [(tokens, length)], draw)
    rows = torch.arange(tokens, device=draw.device)[:, None]
    slots = slots_in(batch.pages, length)[(draw.permutation(length)[:top_k] + 37 * rows) % length]
    counts = torch.tensor([top_k, 1, 0, top_k - 1, PAGE_SIZE + 1, top_k // 2 + 1, top_k], device=draw.device)
    unused = torch.arange(top_k, device=draw.device) >= counts[rows % len(counts)]
    return q, q_latent, cache, chosen_tokens(slots.masked_fill(unused, -1)), scale


def _sm90_objections(problem: AttentionProblem, device: Device) -> list[str]:
    objections = []
    if (problem.latent, problem.head_size) != (512, 64):
        objections.append("for latents of 512 with a rotary part of 64 only")
    if problem.heads % 8:
        objections.append("the heads are not a multiple of 8")
    return hopper_objections(problem, device, objections)


def _needs_gpu(problem: Problem, device: Device) -> list[str]:
    return [] if device.runs_triton else ["needs a GPU"]


def _batched_output(attended: Tensor, weight: Tensor) -> Tensor:
    return batched_gemm(attended.unflatten(1, (len(weight), -1)), weight).flatten(1)


MLA_CACHE = Op(
    name="latent_cache",
    reference=latent_cache,
    make_inputs=_cache_inputs,
    tolerance=rounding_tolerance(2),
    kernels=(Kernel("triton", triton_objections, build_from("eightfold.kernels.mla.triton", "build_cache")),),
    reference_capturable=False,
)

MLA_QUERY = Op(
    name="latent_query",
    reference=latent_query,
    make_inputs=_query_inputs,
    tolerance=rounding_tolerance(2),
    kernels=(Kernel("triton", triton_objections, build_from("eightfold.kernels.mla.triton", "build_query")),),
)

MLA_ATTENTION = Op(
    name="latent_attention",
    reference=latent_attention,
    make_inputs=ATTENTION.make_inputs,
    tolerance=ATTENTION.tolerance,
    kernels=(
        Kernel("cuda_sm90", _sm90_objections, build_from("eightfold.kernels.mla.sm90.launch")),
        Kernel("triton", triton_attention_objections, build_from("eightfold.kernels.attention.triton")),
    ),
    reference_capturable=False,
)

SPARSE_MLA_ATTENTION = Op(
    name="sparse_latent_attention",
    reference=sparse_latent_attention,
    make_inputs=_sparse_inputs,
    tolerance=ATTENTION.tolerance,
    kernels=(
        Kernel(
            "triton",
            triton_attention_objections,
            build_from("eightfold.kernels.attention.triton", "build_sparse"),
        ),
    ),
    reference_capturable=False,
)

MLA_OUTPUT = Op(
    name="latent_output",
    reference=latent_output,
    make_inputs=_output_inputs,
    tolerance=rounding_tolerance(2),
    kernels=(Kernel("torch", _needs_gpu, lambda *_: _batched_output),),
)
