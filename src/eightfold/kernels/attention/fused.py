"""One decode op for everything between `qkv_proj` and `o_proj`: QK-norm, rope, cache write, attention."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from eightfold.dispatch import Device, Draw, Kernel, Op, build_from
from eightfold.kernels.attention.kv_cache import PAGE_SIZE, KVCache, PagedBatch
from eightfold.kernels.attention.op import (
    ATTENTION,
    AttentionProblem,
    attention,
    awkward_sequences,
    inputs_for,
    sm90_objections,
    sm90_quantizing_objections,
)
from eightfold.kernels.attention.rope.op import (
    QKNorm,
    RopeProblem,
    Rotation,
    Temperature,
    rope_cache,
)
from eightfold.kernels.common.fp8 import Quantized, quantize


@dataclass(frozen=True, kw_only=True)
class RopeAttentionProblem(RopeProblem):
    chunk: int | None = None
    quantizes: bool = False
    window: int | None = None
    sinks: bool = False

    def describe(self) -> str:
        chunks = f", chunks of {self.chunk}" if self.chunk else ""
        window = f", window of {self.window}" if self.window else ""
        sinks = ", sinks" if self.sinks else ""
        return super().describe() + chunks + window + sinks + (", quantizing" if self.quantizes else "")

    def private_features(self) -> list[str]:
        return super().private_features() + self.attention.private_features()

    def private_arguments(self, sinks: Tensor | None) -> tuple[Any, ...]:
        """The op's last arguments. A registered kernel does not take them, so defaults are not passed."""
        return (self.window, self.value_norm, sinks) if self.private_features() else ()

    @property
    def attention(self) -> AttentionProblem:
        return AttentionProblem(
            dtype=self.dtype,
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_size=self.head_size,
            fp8_cache=self.fp8_cache,
            decode_only=True,
            chunk=self.chunk,
            window=self.window,
            sinks=self.sinks,
        )


def rope_attention(
    qkv: Tensor,
    rotation: Rotation | None,
    norm: QKNorm | None,
    cache: KVCache,
    batch: PagedBatch,
    scale: float,
    temperature: Temperature | None,
    chunk: int | None,
    quantizes: bool,
    window: int | None = None,
    value_norm: bool = False,
    sinks: Tensor | None = None,
) -> Tensor | Quantized:
    """`rope_cache`, then `attention`, where row s is the last token of sequence s.

    No sequence's page table may hold a page that another sequence writes to. A kernel may read the cache
    before earlier kernels have finished.
    """
    positions, slots = _last_tokens(batch)
    q = rope_cache(qkv, rotation, positions, slots, cache, norm, temperature, "qkv", value_norm)
    out = attention(q, cache, batch, scale, chunk, window, sinks)
    return quantize(out) if quantizes else out


def _last_tokens(batch: PagedBatch) -> tuple[Tensor, Tensor]:
    """The position and the cache slot of each sequence's last token. Padding gets slot -1."""
    positions = (batch.lengths - 1).clamp(min=0)
    live = batch.lengths > 0
    pages = batch.pages.index_select(0, torch.where(live, batch.page_start + positions // PAGE_SIZE, 0))
    return positions, torch.where(live, pages * PAGE_SIZE + positions % PAGE_SIZE, -1)


def make_inputs(problem: RopeAttentionProblem, tokens: int, _: bool, draw: Draw) -> tuple[Any, ...]:
    lengths = [length for _, length in awkward_sequences(problem.attention, tokens)]
    return rope_inputs_for(problem, lengths, draw)


def rope_inputs_for(problem: RopeAttentionProblem, lengths: list[int], draw: Draw) -> tuple[Any, ...]:
    """Arguments for sequences of these lengths, whose last slots still hold NaN."""
    _, cache, batch, scale, *last = inputs_for(problem.attention, [(1, length) for length in lengths], draw)
    sinks = last[-1] if problem.sinks else None
    rows = len(lengths)
    size = problem.head_size
    if draw.device.type != "meta":
        stale = torch.full((rows, problem.kv_heads, size), torch.nan, device=draw.device)
        _, last_slots = _last_tokens(batch)
        cache.write(last_slots, stale, stale)
    angles = draw.uniform(0, 7, max(*lengths, 1), (problem.rotary_size or size) // 2)
    rotation = Rotation(torch.cat([angles.cos(), angles.sin()], dim=1), problem.rope == "interleaved")
    norm = QKNorm.drawn(size, problem.dtype, draw)
    heads = problem.heads + 2 * problem.kv_heads
    qkv = draw.normal(rows, heads, size) * draw.uniform(0.3, 2, rows, heads, 1)
    return (
        qkv.flatten(1).to(problem.dtype),
        None if problem.rope == "none" else rotation,
        norm if problem.qk_norm else None,
        cache,
        batch,
        scale,
        problem.trial_temperature(),
        problem.chunk,
        problem.quantizes,
        *problem.private_arguments(sinks),
    )


def _sm90_objections(problem: RopeAttentionProblem, device: Device) -> list[str]:
    if problem.quantizes:
        objections = sm90_quantizing_objections(problem.attention, device)
    else:
        objections = sm90_objections(problem.attention, device)
    if problem.rope == "none" or problem.temperature:
        objections.append("for layers with rope and no temperature only")
    if problem.rotary_size and (problem.head_size != 256 or problem.rotary_size % 32):
        objections.append("rotates whole heads, or a multiple of 32 values in heads of 256")
    if problem.projections != "qkv":
        objections.append("needs v_proj's result")
    if problem.fp8_cache:
        objections.append("writes 16-bit caches only")
    return objections


ROPE_ATTENTION = Op(
    name="rope_attention",
    reference=rope_attention,
    make_inputs=make_inputs,
    tolerance=ATTENTION.tolerance,
    kernels=(
        Kernel(
            "cuda_sm90",
            _sm90_objections,
            build_from("eightfold.kernels.attention.sm90.launch", "build_with_rope"),
        ),
    ),
    reference_capturable=False,
    sums_may_cancel=True,
)
