"""Launches `sm90_decode.cu` for sequences with one query, and `sm90_prefill.cu` for the rest."""

import math
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from eightfold.dispatch import Device, Run
from eightfold.kernels.attention.kv_cache import PAGE_SIZE, HeadsProblem, KVCache, PagedBatch
from eightfold.kernels.attention.op import AttentionProblem
from eightfold.kernels.attention.rope.op import QKNorm, Rotation
from eightfold.kernels.attention.with_rope import RopeAttentionProblem
from eightfold.kernels.common.arrivals import arrival_counters
from eightfold.kernels.common.fp8 import FP8, GROUP, Quantized
from eightfold.kernels.common.nvrtc import CudaKernel, tensor_map

_TILE = 128  # rows, and keys at a time, in prefill
_SLOTS = 5  # for 128 keys or values each; with heads of 128, no more fit
_WARPS = 6  # in decode, with as many pages in flight as fit in half an SM, beside one of the GEMMs
_MOST_SPLITS = 16
_RESERVED_BYTES = 1024  # of shared memory, for each block


class _Operands(NamedTuple):
    """What both kernels take."""

    result: Tensor | Quantized
    maps: tuple[Any, Any]
    pointers: tuple[Tensor | None, ...]
    scale: float  # for exponentials in base 2

    @staticmethod
    def of(
        problem: HeadsProblem, quantized: bool, x: Tensor, cache: KVCache, batch: PagedBatch, scale: float
    ) -> "_Operands":
        width = problem.heads * problem.head_size
        out = x.new_empty((len(x), width), dtype=FP8 if quantized else x.dtype)
        out_scale = x.new_empty((len(x), width // GROUP), dtype=torch.float32) if quantized else None
        return _Operands(
            out if out_scale is None else Quantized(out, out_scale),
            (page_map(cache.keys), page_map(cache.values)),
            (out, out_scale, *batch),
            scale * math.log2(math.e),
        )


class _Decode:
    def __init__(
        self, problem: AttentionProblem | RopeAttentionProblem, device: Device, quantized: bool
    ) -> None:
        self._kv_heads, self._device, size = problem.kv_heads, device, problem.head_size
        rope, qk_norm = 0, False
        if isinstance(problem, RopeAttentionProblem):
            rope, qk_norm = 1 if problem.rope == "halves" else 2, problem.qk_norm
        stages = 4 if problem.fp8_cache else 2
        stage_bytes = 2 * PAGE_SIZE * size * problem.cache_dtype.itemsize
        rings = _WARPS * (stages * (stage_bytes + 8) + 128)  # with their barriers and softmaxes
        heads, inbox = (problem.heads // problem.kv_heads + 2) * (2 * size + 16), 16 + _MOST_SPLITS * 528
        over_half_an_sm = (device.shared_memory - _RESERVED_BYTES) // 2 + 128
        self._spare = over_half_an_sm - (rings + heads + inbox)
        self._kernel = CudaKernel(
            Path(__file__).with_name("sm90_decode.cu"),
            device,
            over_half_an_sm,
            overlaps=True,
            ROPE=rope,
            QK_NORM=int(qk_norm),
            WARPS=_WARPS,
            STAGES=stages,
            VALUE_BYTES=problem.cache_dtype.itemsize,
            **_macros(problem, quantized),
        )

    @cached_property
    def _largest_cluster(self) -> int:
        """Asked at the first launch, as building a kernel must not open the GPU."""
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
        splits = count_splits(sequences * self._kv_heads, self._device, self._largest_cluster)
        blocks = sequences * self._kv_heads * splits
        # Clusters that start early crowd in pairs onto the first SMs to come free, unless two cannot fit.
        spread = splits > 1 and 2 * blocks > self._device.sm_count
        self._kernel.launch(
            blocks,
            32 * _WARPS,
            *(*operands.maps, heads, *operands.pointers, splits.bit_length() - 1, operands.scale),
            *(*cache, cos_sin),
            *((norm.q_weight, norm.k_weight, float(norm.eps)) if norm else (None, None, 0.0)),
            cluster=splits,
            spare=0 if spread else self._spare,
        )


class _Prefill:
    def __init__(self, problem: AttentionProblem, device: Device, quantized: bool) -> None:
        self._kv_heads, self._sm_count = problem.kv_heads, device.sm_count
        # The ring, the queries and the output, which is padded; then the tile and the barriers.
        shared_memory = (_SLOTS + 2) * 2 * _TILE * problem.head_size + 16 * _TILE + 48 + 24 * _SLOTS
        self._kernel = CudaKernel(
            Path(__file__).with_name("sm90_prefill.cu"),
            device,
            shared_memory,
            overlaps=True,
            SLOTS=_SLOTS,
            VALUE_BYTES=2,
            **_macros(problem, quantized),
        )

    def launch(self, q: Tensor, operands: _Operands, cache: KVCache, sequences: int) -> None:
        share = q.shape[1] // self._kv_heads
        q_map = tensor_map(q.unflatten(1, (self._kv_heads, share)), (_TILE // share, 1, share, 64))
        most_tiles = (len(q) // (_TILE // share) + sequences) * self._kv_heads
        self._kernel.launch(
            min(most_tiles, self._sm_count),
            384,
            *(
                q_map,
                *operands.maps,
                *operands.pointers,
                arrival_counters(q.device),
                sequences,
                operands.scale,
                cache.scales,
            ),
        )


def build(problem: AttentionProblem, device: Device, quantized: bool = False) -> Run:
    decode, prefill = _Decode(problem, device, quantized), _Prefill(problem, device, quantized)

    def launch(
        q: Tensor, cache: KVCache, batch: PagedBatch, scale: float, chunk: int | None = None
    ) -> Tensor | Quantized:
        operands = _Operands.of(problem, quantized, q, cache, batch, scale)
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
        *_: Any,
    ) -> Tensor | Quantized:
        operands = _Operands.of(problem, problem.quantizes, qkv, cache, batch, scale)
        decode.launch(qkv, operands, cache, len(qkv), rotation.cos_sin, norm)
        return operands.result

    return launch


def _macros(problem: AttentionProblem | RopeAttentionProblem, quantized: bool) -> dict[str, Any]:
    return {
        "KV_HEADS": problem.kv_heads,
        "SHARE": problem.heads // problem.kv_heads,
        "SIZE": problem.head_size,
        "CHUNK": problem.chunk or 0,
        "QUANTIZED": int(quantized),
        "BFLOAT16": int(problem.dtype == torch.bfloat16),
        "FP8_CACHE": int(problem.fp8_cache),
    }


def count_splits(clusters: int, device: Device, largest_cluster: int) -> int:
    """The largest power of two that leaves each block an SM of its own, and that the driver allows.

    A cluster cannot leave its group of SMs, and not every group has 16, so those may fill only half the card.
    """
    if 2 * clusters * _MOST_SPLITS <= device.sm_count:
        wanted = _MOST_SPLITS
    else:
        wanted = min(device.sm_count // clusters, _MOST_SPLITS // 2)
    allowed = max(min(wanted, largest_cluster), 1)
    return 1 << (allowed.bit_length() - 1)


def page_map(part: Tensor) -> Any:
    """Its box is one head of 16 rows, in the layout that sm90_pages.cuh describes."""
    kv_heads, size = part.shape[2:]
    width = 128 // part.itemsize
    groups = part.view(-1, 8, kv_heads * size // width, width).transpose(1, 2)
    # A wider fetch would bring the next head's key, which another block reads at another time.
    return tensor_map(groups, (2, size // width, 8, width), fetch_bytes=min(size * part.itemsize, 256))
