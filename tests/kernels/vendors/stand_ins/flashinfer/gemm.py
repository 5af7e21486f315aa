import torch
from stand_in import activations, weights, with_faults

from eightfold.kernels.common.fp8 import dequantize


def fp8_blockscale_gemm_sm90(input, weight, input_scale=None, weight_scale=None, out=None, out_dtype=None):
    assert out.dtype == torch.bfloat16 and out.is_contiguous()
    return out.copy_(with_faults(activations(input, input_scale) @ weights(weight, weight_scale).T))


def gemm_fp8_nt_groupwise(a, b, a_scale, b_scale, scale_major_mode=None, out=None):
    assert scale_major_mode == "K" and len(a) % 4 == 0 and len(b) % 128 == 0
    assert a.is_contiguous() and a_scale.is_contiguous() and out.is_contiguous()
    return out.copy_(dequantize(a, a_scale) @ weights(b, b_scale).T)
