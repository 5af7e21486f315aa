"""Launches `sm90_mla.cu`, and `sm90_mla_merge.cu` for the tiles that it splits."""

import math
from pathlib import Path

import torch
from torch import Tensor

from eightfold.dispatch import Device, Run
from eightfold.kernels.attention.kv_cache import KVCache, PagedBatch
from eightfold.kernels.attention.op import AttentionProblem
from eightfold.kernels.attention.sm90.launch import page_map
from eightfold.kernels.common.arrivals import arrival_counters
from eightfold.kernels.common.nvrtc import CudaKernel

_ROWS = 64
_MERGE_THREADS = 512
# The queries and two runs of keys; 1 KiB for each consumer warp's results; and the softmax statistics, the
# tile's description, the barriers and the tile counter's tickets.
_SHARED_MEMORY = 3 * _ROWS * 2 * (512 + 64) + 8 * 1024 + 1024 + 104


def build(problem: AttentionProblem, device: Device) -> Run:
    # The kernel's TEAM: thread blocks that read the same keys at the same time, for different heads.
    team_blocks = 2 if problem.heads > _ROWS else 1
    blocks = device.sm_count // team_blocks * team_blocks
    part_slots = 2 * blocks  # each thread block leaves at most two partial results
    macros = {
        "HEADS": problem.heads,
        "TEAM": team_blocks,
        "BFLOAT16": int(problem.dtype == torch.bfloat16),
        "FP8_CACHE": int(problem.fp8_cache),
    }
    here = Path(__file__)
    attend = CudaKernel(here.with_name("sm90_mla.cu"), device, _SHARED_MEMORY, overlaps=True, **macros)
    merge = CudaKernel(
        here.with_name("sm90_mla_merge.cu"), device, 0, overlaps=True, THREADS=_MERGE_THREADS, **macros
    )

    def launch(q: Tensor, q_latent: Tensor, cache: KVCache, batch: PagedBatch, scale: float) -> Tensor:
        out = q.new_empty((len(q), problem.heads * problem.latent))
        parts = (
            q.new_empty((part_slots, 4), dtype=torch.int32),
            q.new_empty((part_slots, _ROWS, problem.latent)),
            q.new_empty((part_slots, _ROWS), dtype=torch.float32),
            arrival_counters(q.device),
        )
        maps = [page_map(part[:, :, None]) for part in (q, q_latent)]
        if problem.fp8_cache:
            maps += maps  # placeholders: an FP8 cache is not loaded by TMA
        else:
            maps += [page_map(cache.keys), page_map(cache.values)]
        attend.launch(
            blocks, 384, *maps, *cache, *batch, len(batch.lengths), scale * math.log2(math.e), out, *parts
        )
        merge.launch(part_slots, _MERGE_THREADS, out, *parts)
        return out

    return launch
