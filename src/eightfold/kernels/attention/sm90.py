"""Launches `sm90_decode.cu` for sequences with one query, and `sm90_prefill.cu` for the rest."""

import math
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from eightfold.dispatch import Device, Run
from eightfold.kernels.arrivals import arrival_counters
from eightfold.kernels.attention import AttentionProblem
from eightfold.kernels.fp8 import FP8, GROUP, Quantized
from eightfold.kernels.nvrtc import CudaKernel, tensor_map
from eightfold.kernels.paged import PAGE_SIZE, KVCache, PagedBatch

_TILE = 128  # rows, and keys at a time, in prefill
_SLOTS = 5  # for 128 keys or values each; with heads of 128, no more fit
_WARPS = 8  # in decode, where a block must fit beside one of the GEMMs around it
_MOST_SPLITS = 16


def build(problem: AttentionProblem, device: Device, quantized: bool = False) -> Run:
    kv_heads, size, share = problem.kv_heads, problem.head_size, problem.heads // problem.kv_heads
    kernel = partial(
        CudaKernel,
        overlaps=True,
        KV_HEADS=kv_heads,
        SHARE=share,
        SIZE=size,
        CHUNK=problem.chunk or 0,
        QUANTIZED=int(quantized),
        BFLOAT16=int(problem.dtype == torch.bfloat16),
    )
    folder = Path(__file__).parent
    decode = kernel(folder / "sm90_decode.cu", device, _decode_memory(size), WARPS=_WARPS, STAGES=1)
    prefill = kernel(folder / "sm90_prefill.cu", device, _prefill_memory(size), SLOTS=_SLOTS)

    def launch(
        q: Tensor, cache: KVCache, batch: PagedBatch, scale: float, chunk: int | None = None
    ) -> Tensor | Quantized:
        width, sequences = problem.heads * size, len(batch.lengths)
        out = q.new_empty((len(q), width), dtype=FP8 if quantized else q.dtype)
        out_scale = q.new_empty((len(q), width // GROUP), dtype=torch.float32) if quantized else None
        maps = _page_map(cache.keys), _page_map(cache.values)
        shared = out, out_scale, *batch
        scale *= math.log2(math.e)

        splits = count_splits(sequences * kv_heads, device)
        blocks, split_bits = sequences * kv_heads * splits, splits.bit_length() - 1
        decode.launch(blocks, 32 * _WARPS, *maps, q, *shared, split_bits, scale, cluster=splits)
        if not problem.decode_only:
            q_map = tensor_map(q.unflatten(1, (kv_heads, share)), (_TILE // share, 1, share, 64))
            blocks = min((len(q) // (_TILE // share) + sequences) * kv_heads, device.sm_count)
            prefill.launch(blocks, 384, q_map, *maps, *shared, arrival_counters(q.device), sequences, scale)
        return out if out_scale is None else Quantized(out, out_scale)

    return launch


build_quantizing = partial(build, quantized=True)


def count_splits(clusters: int, device: Device) -> int:
    """The largest power of two that leaves each block an SM of its own.

    A cluster cannot leave its group of SMs, and not every group has 16, so those may fill only half the card.
    """
    if 2 * clusters * _MOST_SPLITS <= device.sm_count:
        return _MOST_SPLITS
    return min(1 << max(device.sm_count // clusters, 1).bit_length() - 1, _MOST_SPLITS // 2)


def _decode_memory(size: int) -> int:
    return _WARPS * (4 * PAGE_SIZE * size + 136) + 16 + _MOST_SPLITS * 528


def _prefill_memory(size: int) -> int:
    """The ring, the queries and the output, which is padded; then the tile and the barriers."""
    return (_SLOTS + 2) * 2 * _TILE * size + 16 * _TILE + 48 + 16 * _SLOTS


def _page_map(part: Tensor) -> Any:
    """Its box is one head of one page, in the layout that sm90_pages.cuh describes."""
    pages, _, kv_heads, size = part.shape
    groups = part.view(2 * pages, 8, kv_heads * size // 64, 64).transpose(1, 2)
    return tensor_map(groups, (2, size // 64, 8, 64))
