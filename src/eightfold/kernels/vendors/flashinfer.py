"""FlashInfer's block-FP8 GEMMs, and its XQA kernel for decode. Written from the source of version 0.7.3.

XQA reads the lengths on the device and splits long sequences by itself. FlashInfer's batch wrappers would
plan each step on the host.
"""

import math

import torch
from torch import Tensor

from eightfold.dispatch import Device, Run
from eightfold.dispatch.libraries import load
from eightfold.kernels.attention.kv_cache import PAGE_SIZE, KVCache, PagedBatch
from eightfold.kernels.attention.op import AttentionProblem
from eightfold.kernels.common.fp8 import Quantized
from eightfold.kernels.gemm.op import LinearProblem
from eightfold.kernels.vendors.row_counts import RowCount, dense_gemm, for_tma
from eightfold.kernels.vendors.triton import page_table

_SCRATCH_BYTES = 2**24  # for the parts of split sequences, of which XQA makes at most one for each SM


def build_linear(problem: LinearProblem, device: Device, tiling: RowCount | None = None) -> Run:
    library = load("flashinfer.gemm")

    def on_hopper(x: Quantized, weight: Tensor, scale: Tensor, out: Tensor) -> None:
        # Its docstring asks for [M, K / 128] scales. It ignores their strides, and reads DeepGEMM's layout.
        codes, x_scale = for_tma(x)
        library.fp8_blockscale_gemm_sm90(codes, weight, x_scale, scale, out=out)

    def on_blackwell(x: Quantized, weight: Tensor, scale: Tensor, out: Tensor) -> None:
        library.gemm_fp8_nt_groupwise(
            x.codes, weight, x.scale.contiguous(), scale, scale_major_mode="K", out=out
        )

    return dense_gemm(on_blackwell if device.capability >= 100 else on_hopper, problem, device, tiling)


def build_attention(problem: AttentionProblem, device: Device) -> Run:
    group = problem.heads // problem.kv_heads
    # `flashinfer.xqa()` would pick a kernel that rounds queries and probabilities to FP8 on Hopper.
    module = load("flashinfer.xqa").get_xqa_module(
        input_dtype=problem.dtype,
        kv_cache_dtype=problem.cache_dtype,
        page_size=PAGE_SIZE,
        head_dim=problem.head_size,
        head_group_ratio=group,
        use_sliding_window=False,
        output_dtype=problem.dtype,
        q_seq_len=1,
    )

    def run(q: Tensor, cache: KVCache, batch: PagedBatch, scale: float, chunk: None = None) -> Tensor:
        sequences = len(q)
        table, lengths = page_table(batch, sequences, len(cache.keys), device)
        q = q.view(sequences, problem.kv_heads, group, -1)
        if cache.scales is not None:  # XQA has one scale for the whole cache, and we have two for each head
            q = (q * cache.scales[0, :, None, None]).to(q.dtype)
        out = torch.empty_like(q)
        module.xqa(
            run_sm90_fp8_mha=False,
            sm_count=device.sm_count,
            num_kv_heads=problem.kv_heads,
            sliding_win_size=0,
            q_scale=scale * math.sqrt(problem.head_size),  # it divides by this root
            output=out.view(sequences, 1, problem.heads, -1),
            rcp_out_scale=1.0,
            q=q.view(sequences, 1, problem.heads, -1),
            sinks=None,
            k_cache=cache.keys,
            v_cache=cache.values,
            k_sf_cache=None,
            v_sf_cache=None,
            page_table=table,
            max_seq_len=table.shape[1] * PAGE_SIZE,
            seq_lens=lengths,
            batch_size=sequences,
            kv_scale=1.0,
            semaphores=table.new_zeros(sequences * problem.kv_heads),
            workspace_buffer=q.new_empty(_SCRATCH_BYTES, dtype=torch.uint8),
            enable_pdl=False,
            q_seq_len=1,
            q_cu_seq_lens=None,
            mask=None,
        )
        if cache.scales is not None:
            out.mul_(cache.scales[1, :, None, None])
        return out.view(sequences, -1).masked_fill_(batch.lengths[:sequences, None] == 0, 0)

    return run
