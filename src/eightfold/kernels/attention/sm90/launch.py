"""Launches `sm90_decode.cu` for sequences with one query, and `sm90_prefill.cu` for the rest."""

import math
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from eightfold.dispatch import Device, Run
from eightfold.kernels.attention.fused import RopeAttentionProblem
from eightfold.kernels.attention.kv_cache import PAGE_SIZE, AttentionShape, KVCache, PagedBatch
from eightfold.kernels.attention.op import AttentionProblem
from eightfold.kernels.attention.rope.op import QKNorm, Rotation, Temperature
from eightfold.kernels.common.arrivals import arrival_counters
from eightfold.kernels.common.fp8 import FP8, GROUP, Quantized, cdiv
from eightfold.kernels.common.nvrtc import CudaKernel, TensorMap, tensor_map
from eightfold.kernels.common.occupancy import padding_to_own_an_sm

_TILE = 128  # a prefill tile's rows
# By head size: the keys that prefill processes at a time, and the slots for them or their values in its ring
# buffer. No more slots fit with heads of 128 or 256.
_RINGS = {64: (128, 5), 128: (128, 5), 256: (64, 4)}
_WARPS = 6  # in decode; their pages in flight fill half an SM, and leave the other half to a GEMM
_WARP_RING_BYTES = 16 * 1024
_MAX_SPLITS = 16
_MOST_TOKENS_PER_CLUSTER = 4


class _Operands(NamedTuple):
    """The arguments that the decode and prefill kernels share, and the op's result."""

    result: Tensor | Quantized
    maps: tuple[TensorMap, TensorMap]  # for the keys and the values
    pointers: tuple[Tensor | None, ...]
    scale: float  # for exponentials in base 2
    sinks: tuple[Tensor, ...]  # empty without sinks, as the kernels then lack that last parameter

    @staticmethod
    def of(
        problem: AttentionShape,
        quantized: bool,
        x: Tensor,
        cache: KVCache,
        batch: PagedBatch,
        scale: float,
        sinks: Tensor | None,
    ) -> "_Operands":
        width = problem.heads * problem.head_size
        out = x.new_empty((len(x), width), dtype=FP8 if quantized else x.dtype)
        out_scale = x.new_empty((len(x), width // GROUP), dtype=torch.float32) if quantized else None
        return _Operands(
            out if out_scale is None else Quantized(out, out_scale),
            (page_map(cache.keys), page_map(cache.values)),
            (out, out_scale, *batch),
            scale * math.log2(math.e),
            () if sinks is None else (sinks,),
        )


class _Decode:
    def __init__(
        self, problem: AttentionProblem | RopeAttentionProblem, device: Device, quantized: bool
    ) -> None:
        self._kv_heads = problem.kv_heads
        self._device = device
        size = problem.head_size
        rope = 0
        rotary_size = size
        qk_norm = False
        value_norm = False
        if isinstance(problem, RopeAttentionProblem):
            rope = 1 if problem.rope == "halves" else 2
            rotary_size = problem.rotary_size or size
            qk_norm = problem.qk_norm
            value_norm = problem.value_norm
        stage_bytes = 2 * PAGE_SIZE * size * problem.cache_dtype.itemsize
        stages = min(_WARP_RING_BYTES // stage_bytes, 4 if problem.fp8_cache else 2)
        rings = _WARPS * (stages * (stage_bytes + 8) + 128)  # including barriers and softmax state
        self._tokens = _tokens_per_cluster(problem)
        queries = self._tokens * problem.heads // problem.kv_heads
        heads = (queries + 2) * (2 * size + 16)  # the queries, a key and a value
        # A partial result from each thread block of the cluster, for each group that this one finishes.
        letters = cdiv(queries * size, GROUP * _MAX_SPLITS) * _MAX_SPLITS
        needed = rings + heads + 16 + letters * 528
        self._padding = padding_to_own_an_sm(needed, device)
        self._kernel = CudaKernel(
            Path(__file__).with_name("sm90_decode.cu"),
            device,
            needed + self._padding,
            overlaps=True,
            ROPE=rope,
            ROTARY=rotary_size,
            QK_NORM=int(qk_norm),
            VALUE_NORM=int(value_norm),
            WARPS=_WARPS,
            TOKENS=self._tokens,
            STAGES=stages,
            VALUE_BYTES=problem.cache_dtype.itemsize,
            **_macros(problem, quantized),
        )

    @cached_property
    def _largest_cluster(self) -> int:
        """Queried at the first launch, because building a kernel must not initialize the GPU."""
        return self._kernel.largest_cluster(32 * _WARPS)

    def launch(
        self,
        heads: Tensor,
        operands: _Operands,
        cache: KVCache,
        sequences: int,
        cos_sin: Tensor | None = None,
        norm: QKNorm | None = None,
    ) -> None:
        fewest_working = cdiv(sequences, self._tokens) * self._kv_heads
        splits = count_splits(fewest_working, self._device, self._largest_cluster)
        blocks = sequences * self._kv_heads * splits
        # Thread blocks that start early pile up in pairs on the first free SMs. To spread them, the launch
        # keeps the padding in its shared memory, so that two cannot fit on one SM.
        spread = blocks <= self._device.sm_count < 2 * blocks
        norm_arguments = (norm.q_weight, norm.k_weight, float(norm.eps)) if norm else (None, None, 0.0)
        self._kernel.launch(
            blocks,
            32 * _WARPS,
            *operands.maps,
            heads,
            *operands.pointers,
            splits.bit_length() - 1,
            operands.scale,
            *cache,
            cos_sin,
            *norm_arguments,
            *operands.sinks,
            cluster=splits,
            unused_shared_memory=0 if spread else self._padding,
        )


class _Prefill:
    def __init__(self, problem: AttentionProblem, device: Device, quantized: bool) -> None:
        self._kv_heads = problem.kv_heads
        self._sm_count = device.sm_count
        size = problem.head_size
        keys, slots = _RINGS[size]
        ring = slots * (2 * keys * size + 24)  # including barriers
        queries = 2 * _TILE * size + 48  # including the tile's description and its barriers
        output = _TILE * (2 * min(size, GROUP) + 16)
        self._kernel = CudaKernel(
            Path(__file__).with_name("sm90_prefill.cu"),
            device,
            ring + queries + output,
            overlaps=True,
            KEYS=keys,
            SLOTS=slots,
            VALUE_BYTES=2,
            **_macros(problem, quantized),
        )

    def launch(self, q: Tensor, operands: _Operands, cache: KVCache, sequences: int) -> None:
        queries_per_kv = q.shape[1] // self._kv_heads
        q_map = tensor_map(
            q.unflatten(1, (self._kv_heads, queries_per_kv)), (_TILE // queries_per_kv, 1, queries_per_kv, 64)
        )
        max_tiles = (len(q) // (_TILE // queries_per_kv) + sequences) * self._kv_heads
        self._kernel.launch(
            min(max_tiles, self._sm_count),
            384,
            q_map,
            *operands.maps,
            *operands.pointers,
            arrival_counters(q.device),
            sequences,
            operands.scale,
            cache.scales,
            *operands.sinks,
        )


def build(problem: AttentionProblem, device: Device, quantized: bool = False) -> Run:
    decode = _Decode(problem, device, quantized)
    prefill = _Prefill(problem, device, quantized)

    def launch(
        q: Tensor,
        cache: KVCache,
        batch: PagedBatch,
        scale: float,
        chunk: int | None = None,
        window: int | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor | Quantized:
        operands = _Operands.of(problem, quantized, q, cache, batch, scale, sinks)
        decode.launch(q, operands, cache, len(batch.lengths))
        if not problem.decode_only:
            prefill.launch(q, operands, cache, len(batch.lengths))
        return operands.result

    return launch


build_quantizing = partial(build, quantized=True)


def build_with_rope(problem: RopeAttentionProblem, device: Device) -> Run:
    decode = _Decode(problem, device, problem.quantizes)

    def launch(
        qkv: Tensor,
        rotation: Rotation,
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
        operands = _Operands.of(problem, problem.quantizes, qkv, cache, batch, scale, sinks)
        decode.launch(qkv, operands, cache, len(qkv), rotation.cos_sin, norm)
        return operands.result

    return launch


def _tokens_per_cluster(problem: AttentionProblem | RopeAttentionProblem) -> int:
    """The rows of a verify step that read the keys together. Their heads fill a multiply's columns."""
    queries_per_kv = problem.heads // problem.kv_heads
    shared_pages = isinstance(problem, AttentionProblem) and problem.shared_pages
    if not shared_pages or queries_per_kv * problem.head_size % GROUP:
        return 1
    columns = 16 if queries_per_kv > 2 and problem.head_size <= 128 else 8
    return min(max(columns // queries_per_kv, 1), _MOST_TOKENS_PER_CLUSTER)


def _macros(problem: AttentionProblem | RopeAttentionProblem, quantized: bool) -> dict[str, int]:
    return {
        "KV_HEADS": problem.kv_heads,
        "SHARE": problem.heads // problem.kv_heads,
        "SIZE": problem.head_size,
        "CHUNK": problem.chunk or 0,
        "WINDOW": problem.window or 0,
        "SINKS": int(problem.sinks),
        "QUANTIZED": int(quantized),
        "BFLOAT16": int(problem.dtype == torch.bfloat16),
        "FP8_CACHE": int(problem.fp8_cache),
    }


def count_splits(clusters: int, device: Device, largest_cluster: int) -> int:
    """The KV splits: the largest power of two that the driver allows and that gives each block its own SM.

    A cluster must fit in one GPC, and not every GPC has 16 SMs. So clusters of 16 may only fill half the GPU.
    """
    if 2 * clusters * _MAX_SPLITS <= device.sm_count:
        wanted = _MAX_SPLITS
    else:
        wanted = min(device.sm_count // clusters, _MAX_SPLITS // 2)
    allowed = max(min(wanted, largest_cluster), 1)
    return 1 << (allowed.bit_length() - 1)


def page_map(part: Tensor) -> TensorMap:
    """A TMA descriptor that copies one head of one page, in the layout that sm90_pages.cuh describes."""
    kv_heads, size = part.shape[2:]
    width = 128 // part.itemsize
    groups = part.view(-1, 8, kv_heads * size // width, width).transpose(1, 2)
    # A wider fetch would bring the next head's key, which another thread block reads at another time.
    return tensor_map(groups, (2, size // width, 8, width), fetch_bytes=min(size * part.itemsize, 256))
