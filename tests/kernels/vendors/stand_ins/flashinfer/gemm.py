import torch
from stand_in import activations, weights, with_faults


def fp8_blockscale_gemm_sm90(input, weight, input_scale=None, weight_scale=None, out=None, out_dtype=None):
    assert out is None and out_dtype == torch.bfloat16
    return with_faults(activations(input, input_scale) @ weights(weight, weight_scale).T).to(out_dtype)
