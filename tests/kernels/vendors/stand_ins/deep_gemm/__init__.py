import torch
from stand_in import activations, on_import, weights, with_faults

on_import()


def fp8_gemm_nt(a, b, d, *, disable_ue8m0_cast=False):
    assert disable_ue8m0_cast and d.dtype == torch.bfloat16 and d.is_contiguous()
    d.copy_(with_faults(activations(*a) @ weights(*b).T))


def m_grouped_fp8_gemm_nt_contiguous(a, b, d, grouped_layout, *, disable_ue8m0_cast=False):
    """A tile of 128 rows takes the expert of its first row, and is skipped if that is negative."""
    assert disable_ue8m0_cast and d.dtype == torch.bfloat16 and d.is_contiguous()
    assert grouped_layout.dtype == torch.int32 and grouped_layout.is_contiguous()
    x = activations(*a)
    assert len(x) == len(d) == len(grouped_layout) and len(x) % 128 == 0
    for first in range(0, len(x), 128):
        expert = int(grouped_layout[first])
        if expert >= 0:
            rows = slice(first, first + 128)
            d[rows] = with_faults(x[rows] @ weights(b[0][expert], b[1][expert]).T)
