from types import SimpleNamespace

import torch
from stand_in import with_faults


def get_xqa_module(
    input_dtype,
    kv_cache_dtype,
    page_size,
    head_dim,
    head_group_ratio,
    use_sliding_window,
    output_dtype,
    q_seq_len,
):
    assert not use_sliding_window and q_seq_len == 1

    def xqa(
        run_sm90_fp8_mha,
        sm_count,
        num_kv_heads,
        sliding_win_size,
        q_scale,
        output,
        rcp_out_scale,
        q,
        sinks,
        k_cache,
        v_cache,
        k_sf_cache,
        v_sf_cache,
        page_table,
        max_seq_len,
        seq_lens,
        batch_size,
        kv_scale,
        semaphores,
        workspace_buffer,
        enable_pdl,
        q_seq_len,
        q_cu_seq_lens,
        mask,
    ):
        assert not run_sm90_fp8_mha and isinstance(q_scale, float) and isinstance(kv_scale, float)
        assert (q.dtype, k_cache.dtype, output.dtype) == (input_dtype, kv_cache_dtype, output_dtype)
        assert q.shape == output.shape == (batch_size, 1, num_kv_heads * head_group_ratio, head_dim)
        assert k_cache.shape[1:] == v_cache.shape[1:] == (page_size, num_kv_heads, head_dim)
        assert page_table.shape == (batch_size, max_seq_len // page_size) and seq_lens.shape == (
            batch_size,
            1,
        )
        assert page_table.dtype == seq_lens.dtype == semaphores.dtype == torch.int32
        assert all(tensor.is_contiguous() for tensor in (q, output, page_table, seq_lens))
        assert len(semaphores) >= batch_size * num_kv_heads and not semaphores.any()
        for row, length in enumerate(seq_lens.flatten().tolist()):
            assert 0 < length <= max_seq_len
            pages = page_table[row, : -(-length // page_size)]
            keys, values = (
                kv_scale * part.index_select(0, pages).flatten(0, 1)[:length].float()
                for part in (k_cache, v_cache)
            )
            queries = q[row].float().view(num_kv_heads, head_group_ratio, head_dim)
            scores = torch.einsum("hgd,thd->hgt", queries, keys) * q_scale * head_dim**-0.5
            output[row, 0] = with_faults(torch.einsum("hgt,thd->hgd", scores.softmax(-1), values)).flatten(
                0, 1
            )

    return SimpleNamespace(xqa=xqa)
