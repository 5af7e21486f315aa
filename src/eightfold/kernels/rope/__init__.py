"""From the fused q/k/v projection to attention's inputs: qk-norm, rope and the cache write."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from eightfold.dispatch import Draw, Kernel, Op, build_from
from eightfold.kernels.common import rounding_tolerance, triton_objections
from eightfold.kernels.norm import rms_norm
from eightfold.kernels.paged import PAGE_SIZE, HeadsProblem, KVCache


class QKNorm(NamedTuple):
    """Learned RMS norms over each head of q and of k, applied before rope."""

    q_weight: Tensor
    k_weight: Tensor
    eps: float


@dataclass(frozen=True, kw_only=True)
class RopeProblem(HeadsProblem):
    qk_norm: bool

    def describe(self) -> str:
        return super().describe() + (", qk-norm" if self.qk_norm else "")


def rope_cache(
    qkv: Tensor, cos_sin: Tensor, positions: Tensor, slots: Tensor, cache: KVCache, norm: QKNorm | None
) -> Tensor:
    """Writes k and v to the cache and returns q as [M, heads, head size].

    `qkv` is contiguous [M, (heads + 2 * KV heads) * head size]. Row p of `cos_sin` (float32) holds position
    p's cosines, then its sines; element j of a head turns with element j + head size / 2. `positions` and
    `slots` are int32 [M]. Padding rows have slot -1 and write nothing.
    """
    kv_heads, size = cache.keys.shape[2:]
    heads = qkv.unflatten(1, (-1, size))
    qk, v = heads[:, :-kv_heads].float(), heads[:, -kv_heads:]
    if norm is not None:
        q, k = qk[:, :-kv_heads], qk[:, -kv_heads:]
        qk = torch.cat([rms_norm(q, norm.q_weight, norm.eps), rms_norm(k, norm.k_weight, norm.eps)], dim=1)
    cos, sin = cos_sin.index_select(0, positions)[:, None].chunk(2, dim=-1)
    low, high = qk.chunk(2, dim=-1)
    qk = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(qkv.dtype)

    live = (slots >= 0).nonzero()[:, 0]
    targets = slots.index_select(0, live).long()
    for store, new in zip(cache, (qk[:, -kv_heads:], v), strict=True):
        store.flatten(0, 1).index_copy_(0, targets, new.index_select(0, live))
    return qk[:, :-kv_heads].contiguous()


def make_inputs(problem: RopeProblem, tokens: int, _: bool, draw: Draw) -> tuple[Any, ...]:
    size, device, longest = problem.head_size, draw.device, 300
    qkv = draw.activations(tokens, (problem.heads + 2 * problem.kv_heads) * size, problem.dtype)
    angles = draw.uniform(0, 7, longest, size // 2)
    positions = draw.uniform(0, longest - 1, tokens).int()
    pages = tokens // PAGE_SIZE + 2
    slots = draw.permutation(pages * PAGE_SIZE)[:tokens]
    slots[3::7] = -1
    q_weight, k_weight = (draw.uniform(0.3, 1.7, size).to(problem.dtype) for _ in range(2))
    norm = QKNorm(q_weight, k_weight, 0.3) if problem.qk_norm else None
    cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1)
    return qkv, cos_sin, positions, slots, problem.stale_cache(pages, device), norm


ROPE_CACHE = Op(
    name="rope_cache",
    reference=rope_cache,
    make_inputs=make_inputs,
    tolerance=rounding_tolerance(2),
    kernels=(Kernel("triton", triton_objections, build_from(f"{__name__}.portable")),),
    reference_capturable=False,
)
